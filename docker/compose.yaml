# MRD has no password and no encryption, so both ports are published to this machine alone.
name: zsdugp
services:
  server:
    image: zsdugp-server
    build:
      context: ..
      dockerfile: docker/server.Dockerfile
    user: "65534"
    restart: unless-stopped
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:19002/health')"]
      interval: 30s
      timeout: 10s
      start_period: 2m
    ports:
      - "127.0.0.1:9002:9002"

  gadgetron:
    profiles: [gadgetron]
    image: zsdugp-gadgetron
    build:
      context: ..
      dockerfile: docker/gadgetron.Dockerfile
    ports:
      - "127.0.0.1:9003:9002"

  gadgetron-cuda:
    profiles: [gadgetron-cuda]
    image: zsdugp-gadgetron-cuda
    build:
      context: ..
      dockerfile: docker/gadgetron.Dockerfile
      args:
        VARIANT: cuda
        TORCH_INDEX: https://download.pytorch.org/whl/cu126
    gpus: all
    ports:
      - "127.0.0.1:9003:9002"
