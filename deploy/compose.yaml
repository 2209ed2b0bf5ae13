# Start one of the two on each machine. Its settings go in a file named .env, beside this one.
#   docker compose --profile coordinator up --detach     PLEURA_HOST
#   docker compose --profile node up --detach            PLEURA_SITE, PLEURA_DATA and, at first, PLEURA_INVITE
name: pleura

x-confined: &confined
  image: pleura
  pull_policy: build
  build:
    context: ..
    dockerfile: deploy/Dockerfile
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  coordinator:
    <<: *confined
    profiles: [coordinator]
    command: [coordinator, serve, "--host=${PLEURA_HOST:-}", --port=9443, --bind=0.0.0.0]
    ports: ["9443:9443"]
    volumes: ["coordinator:/state"]
    healthcheck:
      test: [CMD, pleura, coordinator, status]

  node:
    <<: *confined
    profiles: [node]
    command: [node, join, "--site=${PLEURA_SITE:-}", --data=/data]
    environment: [PLEURA_INVITE, HTTPS_PROXY]
    ulimits: {core: 0}  # a core dump would hold films
    volumes:
      - node:/state
      - witness:/witness  # never restore this one from a backup
      - ${PLEURA_DATA:-./films}:/data:ro

volumes:
  coordinator:
  node:
  witness:
