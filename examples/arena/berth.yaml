# Two game servers, each with a public UDP port and three debug ports that only
# the office may reach. From the repository's root:
#
#   go run ./cmd/berth up --firewall=false -f examples/arena/berth.yaml
ranges:
  - name: game
    ports: 7000-7099
    allow: [any]
  - name: tools
    ports: 7100-7199
    allow: [10.1.0.0/24]
  - name: default
    ports: 7200-7299
workloads:
  - name: arena
    count: 2
    command: [go, run, .] # in this file's directory
    ports:
      - {name: game, range: game, protocol: udp}
      - {name: status, range: tools}
      - {name: metrics, range: tools}
      - {name: admin, range: tools}
    checks:
      - {type: http, port: status, path: /healthz}
