"""A limit on what a coordinator can make a site download."""

import httpx


def limit_responses(client: httpx.Client, limit: int) -> None:
    """Has the client judge each response by its headers, before it reads the body. A compressed one has no bound."""

    def check(response: httpx.Response) -> None:
        length = response.headers.get("content-length")
        is_plain = not {"transfer-encoding", "content-encoding"} & response.headers.keys()
        if not is_plain or length is None or int(length) > limit:
            raise httpx.RemoteProtocolError(
                f"a response must be uncompressed and state its length, of at most {limit} bytes"
            )

    client.headers["accept-encoding"] = "identity"
    client.event_hooks["response"].append(check)
