# A shop in one zone. Every instance has an address, each database a volume, and each web server part of the uplink.
# Zone a has the hosts for it, but only zone b has the volume space.
id: shop
members:
  - name: db
    count: 2
    resources: {cpu: 8, memory: 32Gi}
    shared: {ip: 1, volume: 500Gi}
    where: {storage: ssd}
  - name: api
    count: 4
    resources: {cpu: 4, memory: 8Gi}
    shared: {ip: 1}
    image: shop-api:41
  - name: web
    count: 6
    resources: {cpu: 2, memory: 4Gi}
    shared: {ip: 1, uplink_mbps: 500}
constraints:
  - {type: together, by: zone}
  - {type: apart, by: rack, members: [db]}
  - {type: apart, by: rack, members: [web], max: 2}
  - {type: apart, by: host, members: [api], max: 2, soft: true}
