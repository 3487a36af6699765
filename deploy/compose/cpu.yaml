# With no GPU: docker compose -f compose.yaml -f cpu.yaml up --build --wait
services:
  attnd-0:
    image: attnd:cpu
    build: {target: cpu}
    deploy: !reset null
