# Adds history to compose.yaml, with a PostgreSQL of its own. docs/reference/history.md has the steps.
services:
  postgresql:
    image: postgres:17
    user: postgres
    entrypoint: [sh, /opt/ringyard-postgresql/start.sh]
    restart: unless-stopped
    networks: [history]
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local
    environment:
      POSTGRESQL_DATA: /var/lib/postgresql/data
      POSTGRESQL_SECRETS: /etc/ringyard/postgresql
    volumes:
      - ../postgresql:/opt/ringyard-postgresql:ro
      - postgresql:/var/lib/postgresql/data
      - type: bind
        source: ${RINGYARD_SECRETS:-../secrets}/postgresql
        target: /etc/ringyard/postgresql
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      test: [CMD, pg_isready, --host, /tmp/postgresql]
      interval: 5s
      timeout: 5s
      start_period: 2m

  replica:
    networks: [history]
    environment:
      RINGYARD_HISTORY: postgresql://ringyard@postgresql/ringyard?service=history
      PGSERVICEFILE: /etc/ringyard/replica/pg_service.conf
      PGSSLROOTCERT: /etc/ringyard/replica/ca.crt

networks:
  history:
    internal: true

volumes:
  postgresql:
