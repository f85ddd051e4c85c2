"""The Flower ServerApp."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

if TYPE_CHECKING:
    from flip.server.coordinator import Coordinator


def create_server_app(open_coordinator: Callable[[Context], "Coordinator"]) -> ServerApp:
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        open_coordinator(context).run(grid)

    return app
