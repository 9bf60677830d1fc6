# Ringyard's image, with what the bridges need. From the root of the checkout, after building deploy/Dockerfile:
#   docker build -f deploy/bridges/Dockerfile -t ringyard-bridge:0.1.0 .
FROM ringyard:0.1.0
USER 0
RUN --mount=target=/src pip install --no-cache-dir --constraint /src/constraints.txt "/src[kubernetes,openstack]"
USER 10001:10001
CMD ["bridge", "kubernetes"]
