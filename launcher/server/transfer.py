"""Moves bodies over HTTP: a request's within its limits, and a response's whole or as server-sent events."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator
from typing import Any

from aiohttp import web

from launcher.server.errors import APIError, as_api_error

MOST_BODY_BYTES = 4 << 20
_SECONDS_FOR_A_BODY = 30


async def read_body(request: web.Request) -> bytes:
    too_large = f"the body is over the limit of {MOST_BODY_BYTES >> 20} MiB. Split the request."
    if (request.content_length or 0) > MOST_BODY_BYTES:
        raise APIError(413, too_large)
    try:
        return await asyncio.wait_for(request.read(), _SECONDS_FOR_A_BODY)
    except web.HTTPRequestEntityTooLarge:
        raise APIError(413, too_large) from None
    except TimeoutError:
        raise APIError(408, f"the body took over {_SECONDS_FOR_A_BODY} s to arrive. Send it again.") from None
    except (web.RequestPayloadError, ConnectionError):
        raise APIError(400, "the body is cut off, or wrongly encoded. Send it again.") from None


async def send_json(request: web.Request, text: str) -> web.Response:
    """Sends a response and waits until the client has it, so that one that nobody reads counts against the queue."""
    response = web.json_response(text=text)
    with contextlib.suppress(ConnectionError):  # the client has hung up
        await response.prepare(request)
        await response.write_eof()
    return response


async def send_events(request: web.Request, events: AsyncIterator[dict[str, Any]]) -> web.StreamResponse:
    """Sends each event as it comes, and then OpenAI's mark of the end."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})

    async def send(event: dict[str, Any]) -> None:
        await response.write(f"data: {json.dumps(event)}\n\n".encode())

    with contextlib.suppress(ConnectionError):  # the client has hung up
        await response.prepare(request)
        try:
            async for event in events:
                await send(event)
        except ConnectionError:
            raise
        except Exception as error:  # the status has gone out already
            await send(as_api_error(error).body())
        await response.write_eof(b"data: [DONE]\n\n")
    return response
