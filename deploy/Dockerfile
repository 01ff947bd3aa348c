# From the project's root: docker build -f deploy/Dockerfile -t dapr-keepalive:0.3.0 .
FROM python:3.15.1-slim-bookworm AS build
WORKDIR /src
COPY pyproject.toml README.md deploy/constraints.txt ./
COPY service service
RUN python -m venv --without-pip /app \
    && pip --python /app/bin/python install --no-cache-dir --constraint constraints.txt ".[redis,sql,mysql,mongodb]"

FROM python:3.15.1-slim-bookworm
COPY --from=build /app /app
# A container's loopback is out of reach from outside. Off loopback, admin routes need KEEPALIVE_ADMIN_TOKEN.
ENV PATH=/app/bin:$PATH PYTHONDONTWRITEBYTECODE=1 KEEPALIVE_LISTEN=0.0.0.0:8700
# A number, because Kubernetes cannot check runAsNonRoot against a name.
USER 65532:65532
EXPOSE 8700
ENTRYPOINT ["dapr-keepalive"]
CMD ["serve"]
