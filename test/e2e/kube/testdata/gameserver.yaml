apiVersion: agones.dev/v1
kind: GameServer
metadata: {name: arena}
spec:
  ports:
    - {name: default, range: game, containerPort: 7654}
    - {name: tool1, range: tools, protocol: TCP, containerPort: 8080}
    - {name: tool2, range: tools, protocol: TCP, portPolicy: Passthrough}
    - {name: tool3, protocol: TCP, portPolicy: Static, hostPort: 7199, containerPort: 9090}
  template:
    spec:
      containers: [{name: arena, image: none}]
