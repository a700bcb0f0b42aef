package adapter

import (
	"fmt"
	"strings"
	"testing"

	kclient "sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/yaml"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/platform/kube"
)

func TestGameServerPorts(t *testing.T) {
	var gs gameServer
	gs.Spec.Ports = []kube.GameServerPort{{Name: "game"}, {Name: "both", Protocol: "TCPUDP", ContainerPort: 80}, {Name: "peer", PortPolicy: "None"}, {Protocol: "TCP"}}
	for i, p := range gs.Spec.Ports {
		gs.Status.Ports = append(gs.Status.Ports, gameServerStatusPort{p.Name, 7000 + i})
	}
	var got []string
	ports, _ := gs.ports(nil)
	for _, p := range ports {
		got = append(got, fmt.Sprint(p.Name, " ", p.HostPort, ">", p.Target(), "/", p.Protocol))
	}
	if want := "game 7000>7000/udp, both 7001>80/tcp+udp, peer 0>7002/udp, port3 7003>7003/tcp"; strings.Join(got, ", ") != want {
		t.Errorf("got %q", got)
	}
}

func TestAGameServersClaimLastsAsLongAsItDoes(t *testing.T) {
	w := newWorld(t)
	w.hasAgones.Store(true)
	gs := newGameServer()
	must(t, yaml.Unmarshal([]byte(`
apiVersion: agones.dev/v1
kind: GameServer
metadata: {name: arenas-x7, namespace: games, uid: gs, labels: {agones.dev/fleet: arenas}}
spec: {ports: [{name: game, containerPort: 7654}]}
status:
  state: Ready
  nodeName: n1
  ports: [{name: game, port: 7004}]
  addresses: [{type: InternalIP, address: 10.0.0.1}, {type: PodIP, address: 10.244.0.2}, {type: PodIP, address: "fd44::2"}]`), gs))
	reconcile := func(want string) {
		t.Helper()
		w.sync()
		_, err := w.reconcileGameServer(t.Context(), kclient.ObjectKeyFromObject(gs))
		must(t, err)
		w.expect(want)
	}
	must(t, w.cached.Create(t.Context(), gs.DeepCopy()))
	must(t, w.stored.Create(t.Context(), gs.DeepCopy()))
	reconcile("gs:7004")
	if c, err := w.berth.Claim(t.Context(), claimName(gs, "n1", api.ManagedByAgones)); err != nil || c.Service != "arenas.games" || !c.IsReady() ||
		fmt.Sprint(c.Targets(), c.Ports[0].Target()) != "[fd44::2 10.244.0.2] 7654" {
		t.Errorf("%+v, %v", c, err)
	}
	must(t, w.cached.Delete(t.Context(), gs))
	reconcile("gs:7004")
	must(t, w.stored.Delete(t.Context(), gs))
	reconcile("")
}
