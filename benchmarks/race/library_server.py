"""Serves OpenVINO GenAI or onnxruntime-genai, which have no server of their own, for the race.

    python library_server.py {openvino,onnxruntime} MODEL PORT [--draft SMALL] [NAME=VALUE ...]

Run it in an environment that has the library and transformers. It streams greedy chat replies, one
at a time, and `/logits` gives those of a list of tokens. NAME=VALUE are the library's own settings
for speculation.
"""

import argparse
import json
import os
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

Emit = Callable[[list[int]], None]
_CONTEXT = 2048


class OpenVino:
    def __init__(self, model: Path, draft: Path | None, threads: int, settings: dict[str, Any]):
        import openvino_genai

        self._model, self._settings = model, settings
        self._options = {"INFERENCE_NUM_THREADS": threads}
        scheduler = openvino_genai.SchedulerConfig()
        scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = False, _CONTEXT
        options = self._options | {"scheduler_config": scheduler}
        if draft:
            options["draft_model"] = openvino_genai.draft_model(draft, "CPU", **self._options)
        elif "max_ngram_size" in settings:
            options["prompt_lookup"] = True
        self._pipeline = openvino_genai.LLMPipeline(model, "CPU", **options)

    def generate(self, prompt: list[int], count: int, emit: Emit) -> None:
        import openvino
        import openvino_genai

        class Streamer(openvino_genai.StreamerBase):
            def write(self, tokens: int | list[int]) -> Any:
                emit(tokens if isinstance(tokens, list) else [tokens])
                return openvino_genai.StreamingStatus.RUNNING

            def end(self) -> None:
                pass

        config = self._pipeline.get_generation_config()
        config.update_generation_config(max_new_tokens=count, do_sample=False, **self._settings)
        self._pipeline.generate(openvino.Tensor(np.array([prompt])), config, Streamer())

    def logits(self, tokens: list[int]) -> Any:
        import openvino

        model = openvino.compile_model(self._model / "openvino_model.xml", "CPU", self._options)
        ids = np.array([tokens])
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        inputs |= {"position_ids": np.arange(len(tokens))[None], "beam_idx": np.zeros(1, np.int32)}
        return model(inputs)["logits"][0]


class OnnxRuntime:
    def __init__(self, model: Path, draft: Path | None, threads: int, settings: dict[str, Any]):
        import onnxruntime_genai

        def decoder_of(folder: Path) -> dict[str, Any]:
            decoder = json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]
            decoder["session_options"]["intra_op_num_threads"] = threads
            return decoder | {"filename": os.path.relpath(folder / decoder["filename"], model)}

        decoders = {"decoder": decoder_of(model)} | ({"draft": decoder_of(draft)} if draft else {})
        config = onnxruntime_genai.Config(str(model))
        config.overlay(json.dumps({"model": decoders}))
        self._model, self._settings = onnxruntime_genai.Model(config), settings

    def generate(self, prompt: list[int], count: int, emit: Emit) -> None:
        generator, sent = self._start(prompt, count), len(prompt)
        while not generator.is_done():
            generator.generate_next_token()
            tokens = generator.get_sequence(0)[sent:].tolist()
            sent += len(tokens)
            emit(tokens)

    def logits(self, tokens: list[int]) -> Any:
        return self._start(tokens, 1).get_output("logits")[0]

    def _start(self, prompt: list[int], count: int) -> Any:
        import onnxruntime_genai

        params = onnxruntime_genai.GeneratorParams(self._model)
        params.set_search_options(do_sample=False, max_length=len(prompt) + count)
        if self._settings:
            params.set_speculative_options(**self._settings)
        generator = onnxruntime_genai.Generator(self._model, params)
        generator.append_tokens(prompt)
        return generator


def handler_of(engine: OpenVino | OnnxRuntime, tokenizer: Any) -> type[BaseHTTPRequestHandler]:
    class Handler(BaseHTTPRequestHandler):
        disable_nagle_algorithm = True

        def do_POST(self) -> None:
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()
            if self.path == "/logits":
                self.wfile.write(np.asarray(engine.logits(body), np.float32).tobytes())
                return
            chat = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)
            prompt, reply = chat["input_ids"], []

            def emit(tokens: list[int]) -> None:
                reply.extend(tokens)
                text = tokenizer.decode(tokens, skip_special_tokens=True)
                self._send(choices=[{"delta": {"content": text}}])

            engine.generate(prompt, body["max_tokens"], emit)
            usage = {"prompt_tokens": len(prompt), "completion_tokens": len(reply)}
            self._send(choices=[{"finish_reason": "stop"}], usage=usage)

        def _send(self, **event: object) -> None:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    return Handler


def main() -> None:
    engines = {"openvino": OpenVino, "onnxruntime": OnnxRuntime}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("engine", choices=engines)
    parser.add_argument("model", type=Path)
    parser.add_argument("port", type=int)
    parser.add_argument("settings", nargs="*")
    parser.add_argument("--draft", type=Path)
    parser.add_argument("--threads", type=int, default=2)
    given = parser.parse_intermixed_args()
    settings = {name: json.loads(value) for name, value in (s.split("=") for s in given.settings)}
    engine = engines[given.engine](given.model, given.draft, given.threads, settings)
    handler = handler_of(engine, AutoTokenizer.from_pretrained(given.model))
    HTTPServer(("127.0.0.1", given.port), handler).serve_forever()


if __name__ == "__main__":
    main()
