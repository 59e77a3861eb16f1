# A mixture of experts with a DFlash2 head, adaptive draft length and draft truncation, set by the
# variables of vLLM's adaptive-k overlays. None of their source files is mounted.
#   MODEL=... DFLASH_MODEL=... docker compose -f compose.yaml -f compose.adaptive.yaml up --build
services:
  outrider:
    command:
      - ${MODEL:?name the target, as a hub id or a path under /models}
    environment:
      SPEC_METHOD: dflash
      DFLASH_MODEL: ${DFLASH_MODEL:?name the target's DFlash or DFlash2 head}
      SPEC_TOKENS: ${SPEC_TOKENS:-7}
      SPEC_EXTRA: >-
        {"disable_eagle_block_drop": true, "attention_backend": "TRITON_ATTN",
        "num_speculative_tokens_per_batch_size": [[1,1,7],[2,2,5],[3,3,4],[4,4,3],[5,5,2],[6,32,7]]}
      EXTRA_ARGS: --scheduler-cls vllm.v1.core.sched.adaptive_k.AdaptiveKScheduler

      VLLM_ADAPTIVE_K_CONTROL: /control/length
      VLLM_ADAPTIVE_K_PER_REQUEST: ${VLLM_ADAPTIVE_K_PER_REQUEST:-0}
      VLLM_ADAPTIVE_K_CODE_MODE: ${VLLM_ADAPTIVE_K_CODE_MODE:-gated}
      VLLM_ADAPTIVE_K_ONLINE: ${VLLM_ADAPTIVE_K_ONLINE:-1}
      VLLM_ADAPTIVE_K_MODEL: ${VLLM_ADAPTIVE_K_MODEL:-}
      # Read only if ONLINE is 0. A table describes one machine, so none is given here.
      VLLM_ADAPTIVE_K_COST_MS: ${VLLM_ADAPTIVE_K_COST_MS:-}

      VLLM_DRAFT_TRUNC_CONTROL: /control/cut
      VLLM_DRAFT_TRUNC_TAU: ${VLLM_DRAFT_TRUNC_TAU:-0.3}
      VLLM_DRAFT_TRUNC_EXPLORE: ${VLLM_DRAFT_TRUNC_EXPLORE:-4}
      VLLM_DRAFT_TRUNC_LOG: ${VLLM_DRAFT_TRUNC_LOG:-}
    volumes:
      # A folder, because an editor replaces a file and a mount would keep the old one.
      - ./control:/control:ro
