"""The socket."""

import socket

import pytest

from outrider.server.listener import _listen


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="the machine has no IPv6")
def test_listening_on_every_ipv6_address_takes_ipv4_too():
    with _listen("::", 0) as listener:
        socket.create_connection(("127.0.0.1", listener.getsockname()[1]), timeout=5).close()
