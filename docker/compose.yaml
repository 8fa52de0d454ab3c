# Start an S3 server, pack into it, and train on two nodes of two ranks:
#   docker compose -f docker/compose.yaml up --build node-0 node-1
# The keys are for this private network alone: no port is published.
name: wdsload

x-environment: &environment
  AWS_ENDPOINT_URL: http://s3:8333
  AWS_ACCESS_KEY_ID: example-key
  AWS_SECRET_ACCESS_KEY: example-secret
  AWS_DEFAULT_REGION: us-east-1
  AWS_EC2_METADATA_DISABLED: "true"
  NODES: "2"
  RANKS_PER_NODE: "2"
  MASTER_ADDR: node-0
  MASTER_PORT: "29500"

x-wdsload: &wdsload
  build:
    context: ..
    dockerfile: docker/Dockerfile
    args:
      TORCH_INDEX: ${TORCH_INDEX:-}
  init: true

x-node: &node
  <<: *wdsload
  command:
    - /app/docker/node.sh
    - folder
    - s3://my-bucket/shapes
    - --checkpoint=s3://my-bucket/run.pt
    - --epochs=${EPOCHS:-3}
  depends_on:
    pack:
      condition: service_completed_successfully

services:
  s3:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      - -s3
      - -s3.config=/etc/s3.json
      - -master.telemetry=false
      - -volume.max=100
    volumes:
      - objects:/data
      - ./s3.json:/etc/s3.json:ro

  pack:
    <<: *wdsload
    command: [python, /app/docker/prepare.py, "s3://my-bucket/shapes"]
    environment: *environment
    depends_on: [s3]

  node-0:
    <<: *node
    environment:
      <<: *environment
      NODE_RANK: "0"

  node-1:
    <<: *node
    environment:
      <<: *environment
      NODE_RANK: "1"

volumes:
  objects:
