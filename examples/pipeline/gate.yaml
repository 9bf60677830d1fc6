# Holds back the deploy step until the site reports that deploys are open:
#   ringyard report deploys_open=1 --ttl 1h
policies:
  - name: deploy-window
    when: request.id == 'deploy'
    gate: site.deploys_open == 1
