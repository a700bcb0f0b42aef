ranges:
  - {name: game, ports: 7000-7099, allow: [10.1.0.0/25]}
  - {name: sidecar, ports: 21000-21255, allow: [10.1.0.0/25]}
  - {name: mesh, ports: 25000-25099, allow: [10.2.0.0/25], managedBy: nomad, network: 10.2.0.0/24, open: claimed}
  - {name: tools, ports: 25100-25199, allow: [10.3.0.0/25], managedBy: nomad, network: 10.3.0.0/24, open: claimed}
