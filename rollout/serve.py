"""Serves a model under OpenAI's protocol. See docs/serving.md."""

import asyncio
import os
import socket
import sys
from collections.abc import Sequence
from importlib.util import find_spec

from rollout.serving.options import count, make_parser, parse, start, whole
from rollout.serving.places import Places
from rollout.serving.ranks import Service
from rollout.text.registry import TOOL_PARSER_NAMES, get_tool_parser
from sharding.errors import UserError


def main(arguments: Sequence[str] | None = None) -> int:
    parser = make_parser("rollout.serve", __doc__)
    add = parser.add_argument
    add("--host", default="127.0.0.1")
    add("--port", type=whole(0, 65535), default=8000, help="0 takes a free one")
    add("--api-key", default=os.environ.get("VLLM_API_KEY"), help="default: $VLLM_API_KEY")
    add("--served-model-name", nargs="+", metavar="NAME", help="default: MODEL")
    add("--max-queued-seqs", type=count, default=16_384, help="running or waiting; more get a 429")
    add("--enable-sleep-mode", action="store_true", help="opens /sleep and /wake_up")
    add("--enable-weight-updates", action="store_true", help="opens /weights and /generate")
    add(
        "--enable-auto-tool-choice",
        dest="hints",
        action="append_const",
        const="--enable-auto-tool-choice",
        help="always on",
    )
    add("--allowed-local-media-path", metavar="FOLDER", help="where file:// URLs may point")
    add("--allowed-media-domains", nargs="+", default=[], metavar="HOST", help="where media may be fetched")
    add("--tool-call-parser", choices=TOOL_PARSER_NAMES, help="default: detected from the chat template")
    options = parse(parser, arguments)
    if options.api_key == "":
        parser.error("the API key is empty. Give one, or leave out --api-key and unset VLLM_API_KEY")
    if (options.enable_sleep_mode or options.enable_weight_updates) and not options.api_key:
        parser.error("routes that change the server need a key. Add --api-key")
    if not (find_spec("aiohttp") and find_spec("prometheus_client")):
        parser.error("the server needs more packages. Run `pip install 'hotbunk[serve]'`")
    if "RANK" not in os.environ:  # Before the model loads, which can take minutes.
        try:
            _listen(options.host, options.port).close()
        except UserError as error:
            parser.error(str(error))
    return start(options)


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise UserError(f"Cannot listen on {host}:{port}: {error}. Change --host or --port.") from None


async def run(service: Service) -> None:
    from aiohttp import web

    from rollout.serving.api import Api, Vocabulary, make_runner, refusals
    from rollout.serving.control import Control, Metrics, key_check

    options, source, pool, stop = service
    metrics, places = Metrics(pool), Places(options.allowed_local_media_path, options.allowed_media_domains)
    tool_parser = get_tool_parser(options.tool_call_parser) if options.tool_call_parser else None
    vocabulary = Vocabulary(source.tokenizer, source.media, tool_parser)
    if notice := vocabulary.format.probe.describe_parser_mismatch("--tool-call-parser"):
        print(notice, flush=True)
    if tags := vocabulary.format.response_parser.find_special_section_tags():
        print(
            f"The special tokens {', '.join(tags)} are removed from the text of responses. "
            "To keep them, send skip_special_tokens=false.",
            flush=True,
        )
    api = Api(pool, vocabulary, options.served_model_name or [options.model], places, pool.check_capacity)
    control = Control(pool, source, options.enable_sleep_mode, options.enable_weight_updates)
    routes = [*api.routes(), *control.routes(), web.get("/metrics", metrics.show)]
    guards = [key_check(options.api_key)] if options.api_key else []
    runner = await make_runner(
        routes, vocabulary.body_bytes(pool.max_len), [metrics.observe, refusals, *guards]
    )
    try:
        site = web.SockSite(runner, _listen(options.host, options.port), backlog=4096)
        await site.start()
        print(f"Serving {options.model} at {site.name}/v1, with up to {pool.max_len:,} tokens.", flush=True)
        while not stop.number:
            await asyncio.sleep(0.1)
        await pool.stop()  # First, so that the open requests are answered.
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    sys.exit(main())
