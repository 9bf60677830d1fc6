# A whole cluster on one machine. RINGYARD_REPLICAS sets the number of replicas; docs/reference/deploy.md has the steps.
name: ringyard

x-confined: &confined
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  ulimits:
    nofile: 65536
  logging:
    driver: local  # It rotates, which the default does not.

x-ringyard: &ringyard
  <<: *confined
  build:
    context: ../..
    dockerfile: deploy/Dockerfile
  init: true

x-zookeeper: &zookeeper
  <<: *confined
  image: zookeeper:3.8
  user: "1000:1000"
  entrypoint: [sh, /opt/ringyard-zookeeper/start.sh]
  restart: unless-stopped
  networks: [store]
  healthcheck:
    test: [CMD, bash, /opt/ringyard-zookeeper/status.sh]
    interval: 5s
    timeout: 5s
    start_period: 10m

x-zookeeper-environment: &zookeeper-environment
  ZOOKEEPER_SERVERS: zookeeper-1,zookeeper-2,zookeeper-3
  ZOOKEEPER_DATA: /data
  ZOOKEEPER_SECRETS: /etc/ringyard/zookeeper
  ZOOKEEPER_HEAP: ${ZOOKEEPER_HEAP:-3g}

x-zookeeper-files: &zookeeper-files ../zookeeper:/opt/ringyard-zookeeper:ro

x-zookeeper-secrets: &zookeeper-secrets
  type: bind
  source: ${RINGYARD_SECRETS:-../secrets}/zookeeper
  target: /etc/ringyard/zookeeper
  read_only: true
  bind: {create_host_path: false}

services:
  zookeeper-1:
    <<: *zookeeper
    environment: {<<: *zookeeper-environment, ZOOKEEPER_ID: "1"}
    volumes: [*zookeeper-files, *zookeeper-secrets, "zookeeper-1:/data"]
  zookeeper-2:
    <<: *zookeeper
    environment: {<<: *zookeeper-environment, ZOOKEEPER_ID: "2"}
    volumes: [*zookeeper-files, *zookeeper-secrets, "zookeeper-2:/data"]
  zookeeper-3:
    <<: *zookeeper
    environment: {<<: *zookeeper-environment, ZOOKEEPER_ID: "3"}
    volumes: [*zookeeper-files, *zookeeper-secrets, "zookeeper-3:/data"]

  # Each is named after its container's host name, and peers reach it there. It waits for ZooKeeper by itself.
  replica:
    <<: *ringyard
    deploy:
      replicas: ${RINGYARD_REPLICAS:-3}
    restart: unless-stopped
    stop_grace_period: 30s
    networks: [store, front]
    environment:
      RINGYARD_STORE: zk://zookeeper-1:2281,zookeeper-2:2281,zookeeper-3:2281/ringyard
      RINGYARD_TOKENS: /var/lib/ringyard/tokens
      RINGYARD_INSECURE_NO_TLS: "true"  # TLS ends at the proxy, and only it publishes a port.
      RINGYARD_ZOOKEEPER_AUTH_FILE: /etc/ringyard/replica/zookeeper-auth
      RINGYARD_ZOOKEEPER_TLS_CA: /etc/ringyard/replica/zookeeper-ca.crt
      RINGYARD_ZOOKEEPER_TLS_CERT: /etc/ringyard/replica/zookeeper-client.crt
      RINGYARD_ZOOKEEPER_TLS_KEY: /etc/ringyard/replica/zookeeper-client.key
    volumes:
      - tokens:/var/lib/ringyard:ro
      - type: bind
        source: ${RINGYARD_SECRETS:-../secrets}/replica
        target: /etc/ringyard/replica
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - |
          import http.client, os, sys
          link = http.client.HTTPConnection(os.environ["RINGYARD_LISTEN"].replace("0.0.0.0", "127.0.0.1"))
          link.request("GET", "/readyz")
          sys.exit(link.getresponse().status != 200)
      interval: 5s
      timeout: 5s
      start_period: 2m

  proxy:
    <<: *confined
    image: haproxy:3.2
    user: haproxy
    restart: unless-stopped
    stop_grace_period: 30s
    networks: [front]
    ports: ["${RINGYARD_PUBLISH:-127.0.0.1:7400}:7400"]
    volumes:
      - ./haproxy.cfg:/usr/local/etc/haproxy/haproxy.cfg:ro
      - type: bind
        source: ${RINGYARD_SECRETS:-../secrets}/proxy
        target: /etc/ringyard/proxy
        read_only: true
        bind: {create_host_path: false}

  # Not a server: docker compose run --rm token create NAME --role admin
  token:
    <<: *ringyard
    profiles: [tools]
    entrypoint: [ringyard, token]
    command: [list]
    network_mode: none
    logging:
      driver: none  # It prints the new token.
    environment:
      RINGYARD_TOKENS: /var/lib/ringyard/tokens
    volumes: ["tokens:/var/lib/ringyard"]

networks:
  front:
  store:
    internal: true

volumes:
  tokens:
  zookeeper-1:
  zookeeper-2:
  zookeeper-3:
