"""A site that is killed at any point of a request rejoins. The test plays the site, one call at a time."""

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2 as fleet
from flwr.proto.message_pb2 import PullObjectRequest, PushObjectRequest
from flwr.proto.node_pb2 import Node
from flwr.supercore.inflatable.inflatable_object import get_all_nested_objects, get_object_tree, iterate_object_tree
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, public_key_to_bytes
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from flip.deployment.folders import SiteFolder, create_deployment
from flip.flower.link import Link
from flip.flower.link_grid import open_grid
from flip.flower.local_api import connect, serve_privately


def site(client, key):
    """A SuperNode's calls, from connecting to the end of one answer. It yields what it has just done."""
    greeting = fleet.ActivateNodeRequest(public_key=public_key_to_bytes(key.public_key()), heartbeat_interval=30)
    node = Node(node_id=client.ActivateNode(greeting).node_id)
    yield "connected"
    while not (found := client.PullMessages(fleet.PullMessagesRequest(node=node))).messages_list:
        yield "found nothing"
    yield "took the request"
    request = message_from_proto(found.messages_list[0])
    where = {"node": node, "run_id": request.metadata.run_id}
    for part in iterate_object_tree(found.message_object_trees[0]):
        assert client.PullObject(PullObjectRequest(object_id=part.object_id, **where)).object_found, "cut short"
    yield "fetched the request"
    reply = Message(RecordDict({"answer": ConfigRecord({"value": 42})}), reply_to=request)
    reply.metadata.__dict__["_message_id"] = reply.object_id
    header = fleet.PushMessagesRequest(
        node=node, messages_list=[message_to_proto(reply)], message_object_trees=[get_object_tree(reply)]
    )
    session, parts = client.PushMessages(header), get_all_nested_objects(reply)
    for part in session.objects_to_push:
        yield "began the reply"
        content = {"object_id": part, "object_content": parts[part].deflate(), "session_id": session.session_id}
        assert client.PushObject(PushObjectRequest(**content, **where)).stored, "cut short"
    yield "sent the reply"
    while True:
        assert not client.PullMessages(fleet.PullMessagesRequest(node=node)).messages_list
        yield "found nothing"


class Server:
    """Asks its one site until it has the answer."""

    def __init__(self, grid):
        self.grid, self.times_asked, self.answer = grid, 0, None
        self.ask()

    def ask(self):
        self.times_asked += 1
        self.sent = self.grid.push_messages([Message(RecordDict(), *self.grid.get_node_ids(), "query")])

    def look(self):
        self.grid._nodes_stale_at = 0  # as if a second had passed
        for reply in list(self.grid.pull_messages(self.sent)):
            if reply.has_error():
                self.ask()
            else:
                self.answer = reply.content["answer"]["value"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("killed_when_it", "server_looks", "times_asked"),
    [
        ("connected", False, 1),
        ("took the request", False, 2),
        ("fetched the request", False, 2),
        ("began the reply", False, 2),
        ("began the reply", True, 2),
        ("sent the reply", False, 1),
    ],
)
def test_a_killed_site_rejoins_and_is_asked_again_only_for_what_was_lost(
    tmp_path, killed_when_it, server_looks, times_asked
):
    folder = create_deployment(tmp_path, host="127.0.0.1", port=1, names=["a"])
    serve_privately(Link(folder).private, folder.socket)
    key = bytes_to_private_key(SiteFolder(tmp_path / "a").key.read_bytes())
    signing = NodeAuthHttpInterceptor(key, key.public_key())
    with open_grid(folder) as grid, connect(FleetHttpClient, folder.socket, signing) as client:
        killed, restarted = site(client, key), site(client, key)
        done = next(killed)
        server = Server(grid)
        while done != killed_when_it:
            done = next(killed)
        if server_looks:
            server.look()

        next(restarted)  # a SuperNode looks for work as soon as it has connected
        for _ in range(12):
            next(restarted)
            server.look()
            if server.answer:
                break
    assert (server.answer, server.times_asked) == (42, times_asked)
