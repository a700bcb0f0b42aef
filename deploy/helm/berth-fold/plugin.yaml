# A Helm 4 post-renderer around "berth fold". It needs berth on the PATH.
#
#   helm plugin install deploy/helm/berth-fold
#   helm install web ./chart --post-renderer berth-fold
apiVersion: v1
type: postrenderer/v1
name: berth-fold
version: 0.1.0
runtime: subprocess
runtimeConfig:
  platformCommand:
    - command: berth
      args: [fold]
