"""A service on localhost for translation and streamed chat. Its clients share each model's steps.

pip install fastapi uvicorn && python samples/serve.py
curl localhost:8000/translate --json '{"sentences": ["The house is wonderful."]}'
curl localhost:8000/chat --json '{"messages": [{"role": "user", "content": "Hello!"}]}'
"""

import argparse
import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Generator
from concurrent.futures import ThreadPoolExecutor

import uvicorn
from fastapi import Body, FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, StreamingResponse

import paddle_fast as pf

TIMEOUT_SECONDS = 60
READERS = ThreadPoolExecutor(256)  # A stream needs a thread while it waits for a token.
STATUSES = {ValueError: 422, TypeError: 422, MemoryError: 413, pf.BusyError: 503, TimeoutError: 504}


async def until_gone(client: Request) -> None:
    while (await client.receive())["type"] != "http.disconnect":
        pass


async def as_lines(tokens: Generator[pf.Token, None, None]) -> AsyncIterator[str]:
    """The server stops this when the client leaves, and closing the stream stops the model."""
    with contextlib.closing(tokens):
        loop = asyncio.get_running_loop()
        while token := await loop.run_in_executor(READERS, next, tokens, None):
            yield json.dumps({"text": token.text, "finish_reason": token.finish_reason}) + "\n"


def refuse(_: Request, error: Exception) -> Response:
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"detail": str(error)}, status)


def make_app(translator: pf.Model, prefix: str, chatbot: pf.Model) -> FastAPI:
    app = FastAPI(exception_handlers=dict.fromkeys(STATUSES, refuse))

    @app.post("/translate")
    async def translate(client: Request, sentences: list[str] = Body(embed=True)) -> Response:  # noqa: B008
        texts = [prefix + sentence for sentence in sentences]
        # Tokenising is done by the caller's thread, which should not be the event loop's.
        future = await run_in_threadpool(
            translator.submit, texts, TIMEOUT_SECONDS, split_special_tokens=True
        )
        watcher = asyncio.create_task(until_gone(client))
        watcher.add_done_callback(lambda _: future.cancel())
        try:
            result = await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            if not watcher.done():
                raise
            return Response(status_code=499)
        finally:
            watcher.cancel()
        pairs = zip(result.texts or [], result.finish_reasons, strict=True)
        return JSONResponse([{"text": text[0], "finish_reason": why[0]} for text, why in pairs])

    @app.post("/chat")
    def chat(messages: list[dict[str, str]] = Body(embed=True, min_length=1)) -> Response:  # noqa: B008
        tokens = chatbot.stream(messages)
        return StreamingResponse(as_lines(tokens), media_type="application/x-ndjson")

    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--translator", default="google-t5/t5-small")
    parser.add_argument("--prefix", default="translate English to German: ")
    parser.add_argument("--chatbot", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--port", type=int, default=8000)
    flags = parser.parse_args()
    app = make_app(pf.load(flags.translator), flags.prefix, pf.load(flags.chatbot))
    uvicorn.run(app, host="127.0.0.1", port=flags.port)


if __name__ == "__main__":
    main()
