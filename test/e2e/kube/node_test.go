//go:build e2e && linux

package kube_test

import (
	"archive/tar"
	"bytes"
	"crypto/sha256"
	"fmt"
	"net/netip"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/miekg/dns"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"

	"github.com/berth/berth/internal/testkit/lab"
)

const (
	nodeAddress  = "10.0.0.1"
	nodeAddress6 = "fd00::1"
	// Programs of the node's own listen on these, and the first is named as an SSH server is.
	sshPort, otherPort = 2222, 2223
)

const containerdConfig = `version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/pause:test"
  disable_cgroup = true
  disable_apparmor = true
  restrict_oom_score_adj = true
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = %q
    conf_dir = %q
  [plugins."io.containerd.grpc.v1.cri".containerd]
    snapshotter = "native"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
      runtime_type = "io.containerd.runc.v2"
      options = {BinaryName = %q}
`

const cniConfig = `{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "ptp", "mtu": 1450, "ipam": {"type": "host-local", "dataDir": %q,
    "ranges": [[{"subnet": "192.168.%[2]d.0/24"}], [{"subnet": "fd%[2]d::/64"}]], "routes": [{"dst": "0.0.0.0/0"}, {"dst": "::/0"}]}}]}`

const kubeletConfig = `apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
protectKernelDefaults: true
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
oomScoreAdj: 0
makeIPTablesUtilChains: false
localStorageCapacityIsolation: false
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 0%%}
volumePluginDir: /run/volume-plugins
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
resolvConf: ""
clusterDomain: cluster.local
clusterDNS: [%s]
crashLoopBackOff: {maxContainerRestartPeriod: 2s}
featureGates: {KubeletCrashLoopBackOffMax: true}
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
`

// machine is a host with containerd and a kubelet.
type machine struct {
	*lab.Host
	// dir has its settings and its disk.
	dir     string
	kubelet []string
	running *lab.Process
}

// newMachine gives a host's Pods the networks 192.168.N.0/24 and fdN::/64. At each boot it runs a script,
// and loads the cluster's images, which are at least those of the arena and pause.
func (c *cluster) newMachine(t *testing.T, h *lab.Host, n int, dns, script string, flags ...string) *machine {
	lab.Peer(t, "containerd")
	c.writeImage(t, "pause", lab.Build(t, "./test/e2e/kube/testdata/pause"))
	c.writeImage(t, "arena", lab.Build(t, "./examples/arena"))
	m := &machine{Host: h, dir: filepath.Join(c.dir, h.Name)}
	write := func(name, content string) string { return c.write(t, filepath.Join(h.Name, name), content) }
	runc := write("runc", "#!/bin/sh\nexec "+lab.Peer(t, "runc")+` --rootless=true "$@"`)
	networks := filepath.Dir(write("cni/pods.conflist", fmt.Sprintf(cniConfig, filepath.Join(m.dir, "addresses"), n)))
	write("containerd.toml", fmt.Sprintf(containerdConfig, filepath.Dir(lab.Peer(t, "cni/ptp")), networks, runc))
	write("daemons", script)
	m.kubelet = append([]string{lab.Peer(t, "kubelet"), "--config=" + write("kubelet.yaml", fmt.Sprintf(kubeletConfig, dns)), "--hostname-override=" + h.Name}, flags...)
	return m
}

func (m *machine) boot() {
	m.running = m.Start("unshare", append([]string{"-m", "-p", "-f", "--kill-child", "--mount-proc", "sh", filepath.Join("testdata", "node.sh"), m.dir}, m.kubelet...)...)
	m.running.Await("Successfully registered node")
}

// startKubelet makes the control plane's host the node n1.
func (c *cluster) startKubelet(t *testing.T) {
	// They are another user's, whose sockets take the most rights to see.
	daemons := fmt.Sprintf(`install %[1]q /run/sshd; install %[1]q /run/web
BERTH_PORT_GAME=5022 BERTH_PORT_STATUS=%[2]d %[4]s /run/sshd &
BERTH_PORT_GAME=5023 BERTH_PORT_STATUS=%[3]d %[4]s /run/web &`, lab.Build(t, "./examples/arena"), sshPort, otherPort, lab.Peer(t, "setpriv")+" --reuid=65534")
	c.newMachine(t, c.Host, 77, nodeAddress, daemons, "--kubeconfig="+c.kubeconfig, "--node-ip="+nodeAddress+","+nodeAddress6).boot()
	c.serveDNS(t)
}

// nextPodGets makes the CNI give out a free IPv4 address next.
func (c *cluster) nextPodGets(t *testing.T, address string) {
	c.write(t, "n1/addresses/pods/last_reserved_ip.0", netip.MustParseAddr(address).Prev().String())
}

// writeImage writes the image localhost/NAME:test, laid out as Berth's
// is, which starts the first of its programs.
func (c *cluster) writeImage(t *testing.T, name string, programs ...string) {
	files := map[string][]byte{}
	for _, program := range programs {
		content, err := os.ReadFile(program)
		must(t, err)
		files["usr/local/bin/"+path.Base(program)] = content
	}
	layer := archive(t, files)
	image := archive(t, map[string][]byte{
		"layer.tar":     layer,
		"manifest.json": fmt.Appendf(nil, `[{"Config": "config.json", "RepoTags": ["localhost/%s:test"], "Layers": ["layer.tar"]}]`, name),
		"config.json": fmt.Appendf(nil, `{"os": "linux", "architecture": %q, "rootfs": {"type": "layers", "diff_ids": ["sha256:%x"]},
			"config": {"User": "65532:65532", "Env": ["PATH=/usr/local/bin"], "Entrypoint": [%q]}}`, runtime.GOARCH, sha256.Sum256(layer), path.Base(programs[0])),
	})
	must(t, os.WriteFile(filepath.Join(c.dir, name+".tar"), image, 0o600))
}

func archive(t *testing.T, files map[string][]byte) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for name, content := range files {
		must(t, w.WriteHeader(&tar.Header{Name: name, Mode: 0o755, Size: int64(len(content))}))
		_, err := w.Write(content)
		must(t, err)
	}
	must(t, w.Close())
	return out.Bytes()
}

// serveDNS stands in for the cluster's DNS and kube-proxy: it resolves Berth's
// Service straight to the servers' Pods.
func (c *cluster) serveDNS(t *testing.T) {
	server := &dns.Server{PacketConn: c.ListenPacket("udp", nodeAddress+":53"), Handler: dns.HandlerFunc(func(w dns.ResponseWriter, query *dns.Msg) {
		reply := new(dns.Msg).SetReply(query)
		reply.RecursionAvailable = true
		defer func() { _ = w.WriteMsg(reply) }()
		question := query.Question[0]
		pods, err := c.core.Pods("berth").List(t.Context(), metav1.ListOptions{LabelSelector: "app.kubernetes.io/component=server"})
		if err != nil || question.Name != "berth.berth.svc.cluster.local." {
			reply.Rcode = dns.RcodeNameError
			return
		}
		for _, pod := range pods.Items {
			if record, err := dns.NewRR(question.Name + " 0 A " + pod.Status.PodIP); err == nil && pod.Status.PodIP != "" && question.Qtype == dns.TypeA {
				reply.Answer = append(reply.Answer, record)
			}
		}
	})}
	go func() { _ = server.ActivateAndServe() }() // until the socket is closed
}
