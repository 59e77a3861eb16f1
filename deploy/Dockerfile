# From the repository's root:
#   docker build -f deploy/Dockerfile -t outrider:0.1.0 .
# Add --build-arg EXTRAS=gpu for GPUs, EXTRAS=ray for Ray Serve, or EXTRAS=gpu,ray.
FROM debian:trixie-slim

# The preStop hooks of llmaz's stock runtimes call curl, and KubeRay's probes call wget.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl python3-venv wget \
    && rm -rf /var/lib/apt/lists/*

# Group 0 may write the cache too, for platforms that choose the user themselves.
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /nonexistent outrider \
    && install -d -o 10001 -g 0 -m 0775 /cache

ARG EXTRAS=""
# Triton builds its launchers at run time. CUDA comes with PyTorch, and the driver from the host.
# Without ibverbs, NCCL would use TCP between machines that have RoCE or InfiniBand.
RUN case "$EXTRAS" in *gpu*) \
        apt-get update \
        && apt-get install --yes --no-install-recommends gcc libc6-dev python3-dev \
            ibverbs-providers \
        && rm -rf /var/lib/apt/lists/* ;; \
    esac

COPY pyproject.toml README.md /source/
COPY src /source/src
RUN python3 -m venv /opt/outrider \
    && /opt/outrider/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

# Stand-ins for the commands that manifests written for vLLM and llama.cpp run.
COPY deploy/image /source/image
RUN chmod -R a+rX /source/image \
    && cp -R /source/image/site-packages/vllm /opt/outrider/lib/python3*/site-packages/ \
    && install -m 0755 /source/image/bin/* /opt/outrider/bin/ \
    && install -d /app \
    && ln -s /opt/outrider/bin/llama-server /app/llama-server \
    && rm -rf /source

# A login shell, which KubeRay may use, would reset PATH.
RUN echo 'PATH=/opt/outrider/bin:$PATH' > /etc/profile.d/outrider.sh

# Kernels are compiled for the host's processor, so that happens at the first start, not here.
ENV PATH=/opt/outrider/bin:$PATH \
    HF_HOME=/cache/huggingface \
    OUTRIDER_CACHE=/cache/outrider \
    OUTRIDER_HEADS=/cache/heads \
    TRITON_CACHE_DIR=/cache/triton \
    PYTHONUNBUFFERED=1
# NVIDIA's runtime mounts the driver for these capabilities. Some platforms put it in this folder.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64
WORKDIR /app
USER 10001:10001
EXPOSE 8000
ENTRYPOINT ["python", "-m", "outrider.cli.container"]
