//go:build e2e && linux

package kube_test

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/crypto/bcrypt"

	"github.com/berth/berth/internal/testkit/lab"
)

const registryAddress = controlAddress + ":5000"

const securedRegistry = `version: 0.1
log: {level: error, accesslog: {disabled: true}}
storage:
  filesystem: {rootdirectory: "%[1]s/registry"}
auth:
  htpasswd: {realm: test, path: "%[1]s/htpasswd"}
http: {addr: "` + registryAddress + `", tls: {certificate: "%[1]s/tls.crt", key: "%[1]s/tls.key"}}
`

// corefile has kubeadm's times.
const corefile = `cluster.local {
  kubernetes {
    kubeconfig %s test
    ttl 30
  }
  cache 30
}`

const apiServerEndpoint = `
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata: {name: kubernetes, labels: {kubernetes.io/service-name: kubernetes}}
addressType: IPv4
endpoints: [{addresses: [` + controlAddress + `]}]
ports: [{name: https, port: 443}]
`

// pair is a cluster of two nodes, with kube-proxy, and a VXLAN between their Pods. The
// control plane, CoreDNS and a registry are on a third host.
type pair struct {
	*cluster
	nodes             map[string]*machine
	allowed, outsider *lab.Host
}

func addressOf(node string) string { return "10.0.0." + strings.TrimPrefix(node, "n") }

func startPair(t *testing.T) *pair {
	control, lan := lab.NewHost(t, "control"), lab.NewNetwork(t)
	p := &pair{nodes: map[string]*machine{}, allowed: lab.NewHost(t, "allowed"), outsider: lab.NewHost(t, "outsider")}
	lan.Join(control, controlAddress+"/8")
	lan.Join(p.allowed, "10.1.0.5/8")
	lan.Join(p.outsider, "10.2.0.5/8")
	p.cluster = startCluster(t, control)
	trust := "SSL_CERT_FILE=" + filepath.Join(p.dir, "ca.crt")
	p.Env = append(p.Env, trust)
	p.run(t, apiServerEndpoint, "kubectl -n default create -f -")
	p.Start(lab.Peer(t, "coredns"), "-conf", p.write(t, "Corefile", fmt.Sprintf(corefile, p.kubeconfig)))

	own, err := os.ReadFile(p.kubeconfig)
	must(t, err)
	kubeconfig := "--kubeconfig=" + p.write(t, "node.kubeconfig", strings.Replace(string(own), "127.0.0.1", controlAddress, 1))
	for n, other := range map[int]int{1: 2, 2: 1} {
		h := lab.NewHost(t, fmt.Sprint("n", n))
		h.Env = append(h.Env, trust)
		lan.Join(h, addressOf(h.Name)+"/8")
		h.Route("0.0.0.0/0", controlAddress)
		h.Forward()
		control.Route(fmt.Sprintf("192.168.8%d.0/24", n), addressOf(h.Name))
		h.Run("sh", "-ec", `$0 link add overlay type vxlan id 1 dstport 8472 local 10.0.0.$1 remote 10.0.0.$2
			$0 address add 192.168.79.$1/24 dev overlay; $0 link set overlay up; $0 route add 192.168.8$2.0/24 via 192.168.79.$2`,
			lab.Peer(t, "ip"), fmt.Sprint(n), fmt.Sprint(other))
		// The limits of connection tracking are the whole machine's, so kube-proxy must leave them alone.
		proxy := fmt.Sprint(lab.Peer(t, "kube-proxy"), " ", kubeconfig, " --hostname-override=", h.Name,
			" --proxy-mode=nftables --cluster-cidr=192.168.80.0/22 --conntrack-max-per-core=0 --oom-score-adj=0 &")
		// The first line is what berth-firewall.service does on a node that has the package.
		restore := "[ ! -e " + filepath.Join(p.dir, h.Name, "package") + " ] || " + lab.Build(t, "./cmd/berth") + " firewall restore\n"
		p.nodes[h.Name] = p.newMachine(t, h, 80+n, controlAddress, restore+proxy, kubeconfig, "--node-ip="+addressOf(h.Name))
		p.nodes[h.Name].boot()
	}
	t.Cleanup(func() { p.showPods(t) })

	// Both nodes see these directories, as they would a network's disks.
	for i := range 4 {
		data := filepath.Join(p.dir, fmt.Sprint("volume-", i))
		must(t, errors.Join(os.Mkdir(data, 0o700), os.Chown(data, 65532, 65532)))
		p.run(t, strings.Replace(fmt.Sprintf(volume, data), "name: berth", "name: "+filepath.Base(data), 1), "kubectl create -f -")
	}
	return p
}

// restart ends all that runs on the nodes at once, and takes what a reboot takes.
func (p *pair) restart(t *testing.T, nodes ...string) {
	for _, node := range nodes {
		m := p.nodes[node]
		m.running.Kill()
		lab.Eventually(t, "the Pods to be gone", func() error { return equal(strings.Contains(m.Run(lab.Peer(t, "ip"), "route"), "veth"), false) })
		m.Run(lab.Peer(t, "nft"), "flush", "ruleset")
		m.Run(lab.Peer(t, "conntrack"), "--flush")
	}
	for _, node := range nodes {
		p.nodes[node].boot()
	}
}

// install follows the manual, with a registry that has TLS and a password. It returns the packaged chart.
func (p *pair) install(t *testing.T, values string) (chart string) {
	hash, err := bcrypt.GenerateFromPassword([]byte("password"), bcrypt.MinCost)
	must(t, err)
	p.write(t, "htpasswd", "studio:"+string(hash))
	p.Start(lab.Peer(t, "docker-registry"), "serve", p.write(t, "registry.yaml", fmt.Sprintf(securedRegistry, p.dir)))
	lab.Eventually(t, "the registry", func() error { return equal(answers(p.Host, "tcp", registryAddress, time.Second), true) })
	p.Env = append(p.Env, "REGISTRY_AUTH_FILE="+filepath.Join(p.dir, "auth.json")) // only now, since the registry takes it for a setting of its own
	p.run(t, "password", "skopeo login --username studio --password-stdin "+registryAddress)
	p.run(t, "", "kubectl -n berth create secret docker-registry registry --from-file=.dockerconfigjson="+filepath.Join(p.dir, "auth.json"))

	page, err := os.ReadFile(filepath.Join(lab.Root(t), "docs", "kubernetes.md"))
	must(t, err)
	_, steps, _ := strings.Cut(string(page), "```sh\nmake dist\n")
	steps, _, _ = strings.Cut(steps, "```")
	chart, image := makeDist(t)
	dist := filepath.Dir(chart)
	here := strings.NewReplacer("registry.example.com", registryAddress, "dist/", dist+"/", "values.yaml", p.write(t, "values.yaml", values))
	out := p.Run("sh", "-ec", `cd "$0"; export DIST="$1" PATH="$2:$PATH"; `+here.Replace(steps), lab.Root(t), dist, filepath.Dir(lab.Peer(t, "helm")))
	must(t, contains(out, "Found nothing wrong"))

	built := p.run(t, "", "skopeo inspect --raw oci-archive:"+image)
	must(t, contains(p.run(t, "", "kubectl -n berth get pods -o jsonpath={..imageID}"), fmt.Sprintf("@sha256:%x", sha256.Sum256([]byte(built)))))
	return chart
}
