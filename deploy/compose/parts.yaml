# What compose.yaml and up.sh extend. It is not run by itself.
services:
  confined:
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    logging:
      driver: local # which rotates

  replica:
    extends: confined
    pull_policy: never
    env_file:
      - tiers.env
      - {path: attnd.env, required: false} # any ATTND_ variable
    volumes: ["kernels:/var/cache/attnd"]
    # The server's own shared memory is not in /dev/shm. This is for callers that use --shared-memory.
    shm_size: ${SHM_SIZE:-8gb}
    ipc: shareable
    ulimits: {memlock: -1}
    stop_grace_period: 2m

  proxy:
    extends: confined
    image: haproxy:3.2.21
    entrypoint: [sh, /etc/attnd-proxy/start.sh]
    environment:
      PROXY_LISTEN: ":8000"
      PROXY_ADMIN: ":8404"
    volumes: ["../haproxy:/etc/attnd-proxy:ro"]
    tmpfs: [/tmp]
    stop_signal: SIGUSR1 # finishes the requests that it has
    stop_grace_period: 2m
