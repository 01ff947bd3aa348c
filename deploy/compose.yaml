# The service, its sidecar, placement and Redis. Add your hosts, with --placement-host-address=placement:50005.
# Set KEEPALIVE_ADMIN_TOKEN and DAPR_API_TOKEN, then: docker compose -f deploy/compose.yaml up --build
# With `--profile router` before `up`, it also runs the router for actors in any language, as the app keepalive-router.
services:
  keepalive:
    image: dapr-keepalive:0.3.0
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    environment:
      KEEPALIVE_ROSTER: dapr://app-records/workers
      KEEPALIVE_PLACEMENT_URL: placement:9090
      KEEPALIVE_NOTICES: notices/keepalive
      KEEPALIVE_ADMIN_TOKEN: ${KEEPALIVE_ADMIN_TOKEN:?set it to a long random string}
      DAPR_RUNTIME_HOST: sidecar
      DAPR_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
    ports:
      - "127.0.0.1:8700:8700"
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    depends_on: [sidecar]

  # It has its own network address: a shared one is lost when the container that owns it restarts.
  # So other containers can reach its API, and the token guards that.
  sidecar:
    image: daprio/daprd:1.19.3
    command:
      - /daprd
      - --app-id=keepalive
      - --placement-host-address=placement:50005
      - --resources-path=/components
    environment:
      DAPR_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
      POD_NAME: keepalive # Fills {podName} in the notices component.
    volumes:
      - ./kubernetes/base/components:/components:ro
    restart: unless-stopped
    depends_on: [placement, redis]

  # The router listens on loopback, so it shares a network with its sidecar. This container owns that network, so that
  # either of the two can restart.
  router-network:
    <<: &router-container
      profiles: [router]
      image: dapr-keepalive:0.3.0
      pull_policy: never # The service `keepalive` builds it.
      read_only: true
      cap_drop: [ALL]
      security_opt: ["no-new-privileges:true"]
      restart: unless-stopped
    entrypoint: [sleep, infinity]
    init: true
    ports:
      - "127.0.0.1:8710:8700"
    depends_on: [keepalive]

  router:
    <<: *router-container
    command: [router]
    environment:
      APP_PORT: "8701"
      APP_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
      DAPR_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
    network_mode: service:router-network
    stop_grace_period: 20s

  router-sidecar:
    profiles: [router]
    image: daprio/daprd:1.19.3
    command:
      - /daprd
      - --app-id=keepalive-router
      - --app-port=8701
      - --dapr-listen-addresses=127.0.0.1
      - --placement-host-address=placement:50005
      - --resources-path=/components
    environment:
      APP_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
      DAPR_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
    volumes:
      - ./router-components:/components:ro
    network_mode: service:router-network
    restart: unless-stopped
    depends_on: [placement, redis]

  # A process reads one roster, so the router's has its own service.
  router-keepalive:
    <<: *router-container
    environment:
      KEEPALIVE_ROSTER: kit://KeepaliveRouter
      KEEPALIVE_PLACEMENT_URL: placement:9090
      KEEPALIVE_ADMIN_TOKEN: ${KEEPALIVE_ADMIN_TOKEN:?set it to a long random string}
      DAPR_API_TOKEN: ${DAPR_API_TOKEN:?set it to a long random string}
    network_mode: service:router-network

  placement:
    image: daprio/placement:1.19.3
    command: [/placement, --port=50005]
    restart: unless-stopped

  redis:
    image: redis:7.4.2-alpine
    command: [redis-server, --appendonly, "yes"]
    volumes:
      - redis:/data
    restart: unless-stopped

volumes:
  redis: {}
