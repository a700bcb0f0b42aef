//go:build e2e && linux

package machine_test

import (
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

// The routing mesh needs IPVS and overlay networks. The guest's Docker is a worker that runs
// no task. The manager is a second engine, in a network namespace of the guest's.
func TestASwarmsRoutingMesh(t *testing.T) {
	files := t.TempDir()
	sh(t, "cp "+lab.Build(t, "./cmd/berth")+" "+lab.Build(t, "./test/peers/echo")+" "+files)
	g := boot(t, files)
	g.write(t, "/etc/mesh.yaml", "ranges: [{name: web, ports: 8080-8089, allow: [10.1.0.0/24], managedBy: docker}]")
	const manager = "docker --host unix:///run/manager.sock "
	g.run(t, `ln -s /mnt/berth /usr/local/bin/berth; systemctl start containerd; systemctl start --no-block docker
		ip netns add manager; ip link add manager type veth peer name eth0 netns manager
		ip address add 10.9.0.2/24 dev manager; ip link set manager up
		ip -n manager address add 10.9.0.1/24 dev eth0; ip -n manager link set eth0 up; ip -n manager link set lo up
		systemd-run nsenter --net=/run/netns/manager dockerd --host unix:///run/manager.sock --pidfile /run/manager.pid \
			--data-root /var/lib/manager --exec-root /run/manager --containerd-namespace manager
		systemd-run --setenv HOME=/root berth up -f /etc/mesh.yaml --docker --address `+guest4)
	g.await(t, manager+"version", "Server")
	// Swarm pulls no image that is named by its id.
	g.run(t, manager+`swarm init --advertise-addr 10.9.0.1
		docker swarm join --token "$(`+manager+`swarm join-token -q worker)" 10.9.0.1
		image=$(tar -C /mnt -c echo | `+manager+`import -)
		`+manager+`service create --detach --no-resolve-image --name web --constraint node.role==manager \
			-p 8080:80 -p 8081:80/udp -p 9000:80 $image /echo 80`)

	g.await(t, "berth claims", `(?s)docker\.web\.ingress\.shop .*8080/tcp +web .*9000/tcp.*8081/udp +web`)
	g.eventually(t, "the office to reach the service", func() error { return connect(g.office, guest4+":8080") })
	g.eventually(t, "an echo for the office", func() error { return echoUDP(g.office, guest4+":8081") })
	g.eventually(t, "the outside to reach the port in no range", func() error { return connect(g.outside, guest4+":9000") })
	g.await(t, "berth doctor", `web\.ingress.*9000.*port_in_no_range`)
	if connect(g.outside, guest4+":8080") == nil || echoUDP(g.outside, guest4+":8081") == nil {
		t.Error("the outside reaches the service")
	}

	t.Log("a neighbour with a route to the mesh's own address does not get round the range")
	entrance := g.run(t, `docker network inspect -f '{{(index .Containers "ingress-sbox").IPv4Address}}' docker_gwbridge | cut -d/ -f1`)
	g.router.Route(entrance+"/32", guest4)
	g.eventually(t, "the office to reach "+entrance, func() error { return connect(g.office, entrance+":8080") })
	if connect(g.outside, entrance+":8080") == nil {
		t.Error("the outside reaches " + entrance)
	}

	t.Log("a manager has the same claim, until the service is removed")
	g.run(t, manager+`node promote "$(docker info -f '{{.Swarm.NodeID}}')"`)
	g.await(t, "docker service ls", "web")
	g.run(t, "docker service update --detach --no-resolve-image --publish-add 8082:80 web")
	g.await(t, "berth claims", `8082/tcp +web`)
	g.run(t, "docker service rm web")
	g.await(t, "berth claims | wc -l", `^1$`)
}
