# Holds the nightly tenant's work while the staging database is busy, or while nobody reports on it:
#   ringyard report db_queries=12 --ttl 10m
policies:
  - name: database-not-overloaded
    when: request.tenant == 'nightly'
    gate: site.db_queries < 100
