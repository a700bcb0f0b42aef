# The arena as an Agones GameServer, for berth plan and berth run --from.
apiVersion: agones.dev/v1
kind: GameServer
metadata:
  name: duel
spec:
  ports:
    - {name: game, range: game, portPolicy: Passthrough, protocol: UDP}
    - {name: status, range: tools, portPolicy: Passthrough, protocol: TCP}
  template:
    spec:
      containers:
        - {name: arena, image: example.com/arena:1}
