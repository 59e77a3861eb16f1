"""Tiny models under the names that the manual uses.

A folder wins over the hub id that it spells, so the examples run as they are written.
"""

import re
import shutil
from functools import cached_property

from tests.docs.manual import ROOT
from tests.support.adapters import write_adapter
from tests.support.checkpoints import write_folder
from tests.support.encoders import write_encoder
from tests.support.gguf_files import write_gguf
from tests.support.heads.cases import CASES, TARGET_LAYERS

# The first pattern that fits a name says which of `StandIns` it gets.
_NAMES = {
    r"HuggingFaceTB/SmolLM2-135M-Instruct|SMALLER_MODEL|DRAFT": "draft",
    r"HuggingFaceTB/SmolLM2-\S+|MODEL": "target",
    r"sentence-transformers/\S+": "embedder",
    r"cross-encoder/\S+": "reranker",
    r"Qwen/Qwen3-8B|my-moe": "deep_target",
    r"z-lab/Qwen3-8B-DFlash-b16|my-moe-dflash2": "dflash_head",
    r"RedHatAI/Qwen3-8B-speculator\.eagle3": "eagle3_head",
    r"zai-org/GLM-4\.5-Air": "with_mtp_layer",
    r"(small|draft|135M)\S*\.gguf": "draft_file",
    r"\S+\.gguf": "target_file",
    r"\w+-lora": "adapter",
    r"(?!plan)\w+\.jsonl": "prompts",
}


class StandIns:
    """Each is written when it is first needed."""

    def __init__(self, folder, target, draft):
        self.folder, self.target, self.draft = folder, target, draft

    def furnish(self, folder, text):
        """Make the folder look like a checkout, with the models and files that the text names."""
        for name in ("deploy", "examples"):
            shutil.copytree(ROOT / name, folder / name)
        for name in set(re.findall(r"(?<![\w./-])\w[\w./-]*", text)):
            if kind := next((k for names, k in _NAMES.items() if re.fullmatch(names, name)), None):
                (folder / name).parent.mkdir(exist_ok=True)
                (folder / name).symlink_to(getattr(self, kind))

    @cached_property
    def deep_target(self):
        return write_folder(self.folder / "deep", num_hidden_layers=TARGET_LAYERS)

    @cached_property
    def embedder(self):
        return write_encoder(self.folder / "embedder")

    @cached_property
    def reranker(self):
        return write_encoder(self.folder / "reranker", "rerank")

    @cached_property
    def dflash_head(self):
        return self._head("dflash2")

    @cached_property
    def eagle3_head(self):
        return self._head("speculators eagle3")

    @cached_property
    def with_mtp_layer(self):
        return self._head("mtp")

    @cached_property
    def target_file(self):
        write_gguf(path := self.folder / "target.gguf", self.target)
        return path

    @cached_property
    def draft_file(self):
        write_gguf(path := self.folder / "draft.gguf", self.draft)
        return path

    @cached_property
    def adapter(self):
        return write_adapter(self.folder / "adapter", self.target)

    @cached_property
    def prompts(self):
        (path := self.folder / "prompts.jsonl").write_text('{"prompt": "the rider rides"}\n')
        return path

    def _head(self, case):
        (folder := self.folder / case).mkdir()
        return CASES[case].write(folder, self.deep_target).path
