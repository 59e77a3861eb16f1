# docker compose up --build
# Variables come from the shell or from a .env file here. See docs/guides/compose.md.
name: outrider

services:
  outrider:
    image: outrider:0.1.0
    build:
      context: ../..
      dockerfile: deploy/Dockerfile
    command:
      - ${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}
      - --draft
      - ${DRAFT:-auto}
    environment:
      OUTRIDER_SHUTDOWN_TIMEOUT: "120"
      # These reach the container only if they are set.
      OUTRIDER_API_KEY:
      HF_TOKEN:
    ports:
      - ${BIND_ADDRESS:-127.0.0.1}:${PORT:-8000}:8000
    volumes:
      - cache:/cache
      - ${MODELS_DIR:-./models}:/models:ro
    healthcheck:
      test: [CMD, curl, --fail, --silent, "http://127.0.0.1:8000/health"]
      interval: 10s
      timeout: 5s
      start_period: 30m # a first start downloads the models
    stop_grace_period: 130s
    restart: unless-stopped
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

volumes:
  cache:
