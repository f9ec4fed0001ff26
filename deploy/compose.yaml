# A server and a job of four workers. See docs/deployment.md.
name: stepgate

x-common: &common
  image: stepgate
  pull_policy: never
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-worker-environment: &worker-environment
  STEPGATE_ADDRESS: server:6064
  STEPGATE_TOKEN_FILE: /run/secrets/worker-token
  STEPGATE_JOB: linear
  STEPGATE_WORLD_SIZE: "4"

x-worker: &worker
  <<: *common
  command: [python, /examples/linear.py, --steps, "100000"]
  secrets: [worker-token]
  depends_on:
    server: {condition: service_healthy}

services:
  server:
    <<: *common
    environment:
      STEPGATE_TOKEN_FILE: /run/secrets/console-token
    secrets: [console-token]
    ports: ["127.0.0.1:6064:6064"]
    volumes: ["recordings:/recordings"]
    healthcheck:
      test: [CMD, python, -c, "import socket; socket.create_connection(('127.0.0.1', 6064), 2)"]
      interval: 5s
      start_period: 30s
  worker-0:
    <<: *worker
    environment: {<<: *worker-environment, STEPGATE_RANK: "0"}
  worker-1:
    <<: *worker
    environment: {<<: *worker-environment, STEPGATE_RANK: "1"}
  worker-2:
    <<: *worker
    environment: {<<: *worker-environment, STEPGATE_RANK: "2"}
  worker-3:
    <<: *worker
    environment: {<<: *worker-environment, STEPGATE_RANK: "3"}

# A secret from a file would keep the file's owner and mode, and the image's user could not read it.
secrets:
  console-token: {environment: CONSOLE_TOKEN}
  worker-token: {environment: WORKER_TOKEN}

volumes:
  recordings:
