//go:build e2e && linux

package mesh_test

import (
	"errors"
	"fmt"
	"strings"
	"testing"

	consulapi "github.com/hashicorp/consul/api"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/berth/berth/internal/testkit/lab"
)

// One of three real servers is cut off from Raft, and then a token is made, as Nomad does for each allocation.
// This Consul serves only its own node's proxies, so every server has the same one.
func TestARealConsulServerThatIsStale(t *testing.T) {
	t.Parallel()
	d := &datacenter{folder: newFolder(t), consul: lab.Peer(t, "consul"), berth: lab.Build(t, "./cmd/berth"), client: lab.NewHost(t, "client")}
	network := lab.NewNetwork(t)
	network.Join(d.client, "10.9.0.9/24")
	d.client.Run("sh", "-ec", `cd "$1"; "$0" tls ca create; "$0" tls cert create -server`, d.consul, string(d.folder))
	servers := map[string]*lab.Host{}
	for _, address := range []string{"10.9.0.1", "10.9.0.2", "10.9.0.3"} {
		h := lab.NewHost(t, "s"+address[len(address)-1:])
		network.Join(h, address+"/24")
		servers[address] = h
		d.startAgent(h, h.Name, address, fmt.Sprintf(`
			server = true
			bootstrap_expect = 3
			retry_join = ["10.9.0.1"]
			retry_interval = "1s"
			client_addr = "127.0.0.1 %s"
			cert_file = %q
			key_file = %q
			ports { https = 8501, grpc = 8502 }`, address, d.path("dc1-server-consul-0.pem"), d.path("dc1-server-consul-0-key.pem")))
	}
	roots := map[string]*consulapi.Client{}
	for address, h := range servers {
		roots[address] = d.register(t, h)
	}
	leader, _, _ := strings.Cut(must(roots["10.9.0.1"].Status().Leader()), ":")
	newToken := func() (secret string) {
		lab.Eventually(t, "a token", func() error {
			token, _, err := roots[leader].ACL().TokenCreate(&consulapi.ACLToken{ServiceIdentities: []*consulapi.ACLServiceIdentity{{ServiceName: "web"}}}, nil)
			if err == nil {
				secret = token.SecretID
			}
			return err
		})
		return secret
	}
	relay := func(name, upstreams string) (*lab.Process, string) {
		address := "unix://" + d.path(name+".sock")
		p := d.client.Start(d.berth, d.flags("relay --ca-file @consul-agent-ca.pem --server-name server.dc1.consul --listen "+address+" --upstream "+upstreams)...)
		p.Await("relay ready")
		return p, address
	}
	first, alone, stale := newToken(), "", ""
	for address := range servers {
		_, socket := relay(address, address+":8502")
		lab.Eventually(t, address+" to serve", func() error { return clusters(t, socket, first) })
		if address != leader {
			alone, stale = socket, address
		}
	}
	servers[stale].Run(lab.Peer(t, "nft"), `add table ip cut; add chain ip cut in { type filter hook input priority 0; }
		add rule ip cut in tcp dport 8300 drop; add rule ip cut in tcp sport 8300 drop`)
	token := newToken()
	if err := clusters(t, alone, token); status.Code(err) != codes.Unauthenticated {
		t.Fatalf("the stale server by itself answers %v", err)
	}

	all, address := relay("all", "10.9.0.1:8502,10.9.0.2:8502,10.9.0.3:8502")
	failures := make(chan error)
	for range 30 {
		go func() { failures <- clusters(t, address, token) }()
	}
	var err error
	for range 30 {
		err = errors.Join(err, <-failures)
	}
	if err != nil {
		t.Fatal(err)
	}
	all.Await("passing over an xDS server.*" + stale)
}
