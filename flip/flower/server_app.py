"""The Flower ServerApp."""

from collections.abc import Callable

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from flip.flower.local_grid import SERVER_NODE, context_of


def create_server_app(coordinate: Callable[[], None]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        coordinate()

    return app


def run_server_app(coordinate: Callable[[], None], grid: Grid) -> None:
    create_server_app(coordinate)(grid, context_of(SERVER_NODE))
