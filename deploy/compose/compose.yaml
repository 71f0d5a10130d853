# The whole stack on one machine: ./make-env.sh && docker compose up --build
# Ports are published on loopback only. Traffic has tokens and no TLS, which is what --insecure allows.
name: rankwatch

x-server: &server
  build: {context: ../.., dockerfile: deploy/Dockerfile, target: server}
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  depends_on: [kafka]
  environment: &environment
    RANKWATCH_KAFKA: kafka:9092
    RANKWATCH_HTTP: 0.0.0.0:7418
    RANKWATCH_INSECURE: "true"
    RANKWATCH_TOKENS: |
      admin read,capture,silence ${ADMIN_TOKEN:?run ./make-env.sh}
      agent agent ${AGENT_TOKEN:?run ./make-env.sh}
      otlp otlp ${OTLP_TOKEN:?run ./make-env.sh}
      read read ${READ_TOKEN:?run ./make-env.sh}
  healthcheck:
    test: [CMD, python3, -c, "import urllib.request; urllib.request.urlopen('http://127.0.0.1:7418/readyz')"]
    start_period: 1m

services:
  agent:
    build: {context: ../.., dockerfile: deploy/Dockerfile, target: agent}
    restart: unless-stopped
    command: [agent, --gateway=gateway:7417, --data-dir=/var/lib/rankwatch, --sys-root=/host/sys, --insecure]
    environment:
      RANKWATCH_NODE: ${NODE_NAME:?run ./make-env.sh}
      RANKWATCH_TOKEN: ${AGENT_TOKEN}
    # docs/how-to/deploy-a-fleet.md explains each privilege.
    pid: host
    cgroup: host
    cap_drop: [ALL]
    cap_add: [SYS_ADMIN, SYS_PTRACE, DAC_OVERRIDE, SETUID, SETGID, KILL, SYS_RESOURCE]
    security_opt: [apparmor=unconfined, label=disable]
    mem_limit: 1g
    volumes:
      - /var/lib/rankwatch:/var/lib/rankwatch
      - /sys:/host/sys:ro
      # Jobs are named after their users.
      - /etc/passwd:/etc/passwd:ro

  gateway:
    <<: *server
    command: [gateway, --grpc=0.0.0.0:7417, --console=console:7418]
    environment:
      <<: *environment
      RANKWATCH_CONSOLE_TOKEN: ${AGENT_TOKEN}
    ports: ["127.0.0.1:7417:7417", "127.0.0.1:7419:7418"]

  processor:
    <<: *server
    command: [processor, --influx=http://influxdb:8086]

  console:
    <<: *server
    command:
      - console
      - --data-dir=/var/lib/rankwatch
      - --influx=http://influxdb:8086
      - --public-url=http://127.0.0.1:7418
    ports: ["127.0.0.1:7418:7418"]
    volumes: ["console:/var/lib/rankwatch"]

  kafka:
    image: apache/kafka:4.1.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: "0"
    volumes: ["kafka:/var/lib/kafka/data"]

  influxdb:
    image: influxdb:1.11
    restart: unless-stopped
    environment: {INFLUXDB_REPORTING_DISABLED: "true"}
    volumes: ["influxdb:/var/lib/influxdb"]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    ports: ["127.0.0.1:9090:9090"]
    secrets: [read_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../helm/rankwatch/files/rules.yaml:/etc/prometheus/rules.yaml:ro
      - prometheus:/prometheus

  alertmanager:
    image: prom/alertmanager:v0.28.1
    restart: unless-stopped
    ports: ["127.0.0.1:9093:9093"]
    volumes:
      - ./alertmanager.yml:/etc/alertmanager/alertmanager.yml:ro
      - alertmanager:/alertmanager

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${ADMIN_TOKEN}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/boards/fleet.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    volumes:
      - ./grafana/datasources.yml:/etc/grafana/provisioning/datasources/rankwatch.yml:ro
      - ./grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/rankwatch.yml:ro
      - ../helm/rankwatch/files/boards:/etc/grafana/boards:ro
      - grafana:/var/lib/grafana

secrets:
  read_token: {environment: READ_TOKEN}

volumes: {alertmanager: {}, console: {}, grafana: {}, influxdb: {}, kafka: {}, prometheus: {}}
