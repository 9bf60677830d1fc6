# From the root of the checkout: docker build -f deploy/Dockerfile -t ringyard:0.1.0 .
FROM python:3.11-slim AS build
COPY . /src
RUN python -m venv /opt/ringyard
RUN /opt/ringyard/bin/pip install --no-cache-dir --constraint /src/constraints.txt /src

FROM python:3.11-slim
COPY --from=build /opt/ringyard /opt/ringyard
# A named volume that is mounted here takes this owner, so `ringyard token` can write to it.
RUN install -d -o 10001 -g 10001 -m 700 /var/lib/ringyard
ENV PATH=/opt/ringyard/bin:$PATH
# Without tokens, TLS and ZooKeeper's credentials, a replica refuses to listen on this address.
ENV RINGYARD_LISTEN=0.0.0.0:7400
# A number, because Kubernetes cannot tell from a name that the user is not root.
USER 10001:10001
EXPOSE 7400
ENTRYPOINT ["ringyard"]
CMD ["serve"]
