//go:build e2e && linux

package machine_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/berth/berth/internal/testkit/lab"
)

func TestMain(m *testing.M) {
	if filepath.Base(os.Args[0]) != "helper" {
		os.Exit(m.Run())
	}
	if err := attachAsCilium(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// attachAsCilium runs in the guest. It gives eth0 a program that lets every packet pass, under Cilium's name.
func attachAsCilium() error {
	const name = "cil_from_netdev"
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: name, Type: ebpf.SchedCLS, License: "MIT", Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()}})
	if err != nil {
		return err
	}
	eth, err := netlink.LinkByName("eth0")
	if err != nil {
		return err
	}
	index := eth.Attrs().Index
	return errors.Join(
		netlink.QdiscAdd(&netlink.Clsact{QdiscAttrs: netlink.QdiscAttrs{LinkIndex: index, Handle: netlink.MakeHandle(0xffff, 0), Parent: netlink.HANDLE_CLSACT}}),
		netlink.FilterAdd(&netlink.BpfFilter{
			FilterAttrs: netlink.FilterAttrs{LinkIndex: index, Parent: netlink.HANDLE_MIN_INGRESS, Handle: 1, Protocol: unix.ETH_P_ALL, Priority: 1},
			Fd:          program.FD(), Name: name, DirectAction: true,
		}))
}

// server is the manual's first server, on a host beside the guest. Its files are in dir.
type server struct {
	host    *lab.Host
	dir     string
	process *lab.Process
}

func newServer(t *testing.T, h *lab.Host) *server {
	s := &server{host: h, dir: t.TempDir()}
	h.Env = append(h.Env, "PATH="+filepath.Dir(lab.Build(t, "./cmd/berth"))+":"+os.Getenv("PATH"),
		"BERTH_SERVER=https://10.0.0.21:4780", "BERTH_CA_FILE=ca.pem", "BERTH_TOKEN_FILE=admin.token")
	s.run("berth tls init --host 10.0.0.21")
	s.start()
	return s
}

func (s *server) start() {
	s.process = s.host.Start("sh", "-c", "cd "+s.dir+" && exec berth server --data data --listen :4780 --token-file admin.token --tls-cert server.pem --tls-key server-key.pem")
	s.process.Await("msg=ready")
}

// run fails the test that made the server's host, so subtests leave it to their parent.
func (s *server) run(script string) string { return s.host.Run("sh", "-ec", "cd "+s.dir+"\n"+script) }

func TestACluster(t *testing.T) {
	g := bootWithBerth(t)
	ranges := section(t, "production.md", "One host", 3)[0]
	ranges.text, _, _ = strings.Cut(ranges.text, "workloads:")

	step(t, "the manual's unit joins by an invite, and root needs no flag", func(t *testing.T) {
		berth, data := lab.Build(t, "./cmd/berth"), t.TempDir()
		first := g.servers.Start(berth, "server", "--data", data, "--cluster", "--cluster-address", "10.0.0.21")
		defer first.Stop()
		first.Await("msg=ready")
		g.servers.Run("sh", "-ec", berth+" apply -f - <<END\n"+ranges.text+"END")
		join := section(t, "production.md", "More hosts", 1)[0]
		join.text = strings.Replace(join.text, "LINE", strings.TrimSpace(g.servers.Run("sh", "-c", berth+" invite 2>/dev/null")), 1)
		g.follow(t, join)
		g.run(t, "systemctl restart berth; berth claim db --port db,host=7160 --wait")
		g.run(t, "systemctl disable --now berth; berth firewall remove; rm -rf /var/lib/berth/* /var/cache/berth/* /run/berth/*")
	})
	t.Run("the manual's server makes its token, and root needs no flag", func(t *testing.T) {
		g.follow(t, ranges)
		g.follow(t, section(t, "production.md", "Servers", 4)[:3]...)
		g.prints(t, "berth ranges", `default +7100-7199`)
		g.prints(t, "sudo -u nobody berth ranges", `/var/lib/berth-server/admin.token; run the command with sudo`)
		g.run(t, "systemctl disable --now berth-server")
	})

	s, manual := newServer(t, g.servers), section(t, "production.md", "Nodes", 3)
	s.run("berth apply -f - <<END\n" + ranges.text + "END\n" + manual[0].text + `
		berth token create docker-edge-1 --role workload --node edge-1 --managed-by docker >docker.token
		berth token create services --role workload --node edge-1 >services.token`)
	for _, file := range []string{"ca.pem", "agent.token", "docker.token", "services.token"} {
		g.write(t, "/etc/berth/"+file, s.run("cat "+file))
	}
	g.run(t, "chmod 600 /etc/berth/*.token")
	g.follow(t, manual[1:]...)

	g.run(t, `sed -i 's|^OPTIONS=|&--docker --docker-token-file /etc/berth/docker.token --metrics-listen `+guest4+`:4782 |' /etc/berth/agent.env
		systemctl restart berth-agent`)
	g.startServices(t, "berth claim --token-file /etc/berth/services.token", "BERTH_TOKEN_FILE=/etc/berth/services.token")
	g.write(t, "/etc/systemd/system/files.service", `
[Unit]
After=berth-agent.service network-online.target
[Service]
ExecStart=/usr/bin/berth run --token-file /etc/berth/services.token --name files --port http,host=7100 -- busybox httpd -f -p 7100
Restart=always
RestartSec=2
[Install]
WantedBy=multi-user.target`)
	g.run(t, "systemctl enable --now files")
	step(t, "the manual's node lets in the office alone", func(t *testing.T) {
		g.keepsOut(t, func() { g.reaches(t, g.office, private()...) })
		g.prints(t, "berth claims", `nginx +edge-1`)
	})

	g.run(t, `printf 'Port 22\nPort 2222\n' >/etc/ssh/sshd_config.d/ports.conf; systemctl restart ssh
		systemd-run --uid www-data busybox httpd -f -p 2223`)
	g.reaches(t, g.outside, 2222, 2223)
	s.run("echo 'ranges: [{name: ops, ports: 2200-2299, allow: [10.9.0.0/24], open: always}]' | berth apply -f -")
	t.Run("with its unit's rights, the agent tells sshd from another user's program", func(t *testing.T) {
		g.await(t, "berth firewall show", `ops +`)
		g.eventually(t, "the range to close", func() error {
			if connect(g.outside, guest4+":2223") == nil {
				return errors.New("2223 is open")
			}
			return nil
		})
		g.prints(t, "berth firewall show", `2222 .*NOT FILTERED`)
		g.reaches(t, g.outside, 2222)
	})
	t.Run("with its unit's rights, the agent sees an eBPF program", func(t *testing.T) {
		g.await(t, "berth claims --port 7160", `enforced$`)
		g.run(t, "/mnt/helper")
		g.await(t, "berth claims --port 7160", `unguarded.*cil_from_netdev`)
		g.run(t, "tc qdisc delete dev eth0 clsact")
	})

	// The network comes only after the agent, as with a slow DHCP server.
	g.run(t, `sed -i '/address 192/a\  pre-up until systemctl -q is-active berth-agent; do sleep 1; done' /etc/network/interfaces`)
	s.process.Stop()
	g.keepsOut(t, func() {
		step(t, "a reboot with the servers away and a late network lets nobody else in", func(t *testing.T) {
			g.reboot(t)
			g.reaches(t, g.office, plainPort, containerPort)
			g.await(t, "journalctl -b -u berth-claim@nginx", `waiting: `)
			g.await(t, "busybox wget -qO- http://"+guest4+":4782/metrics", `go_goroutines`)
			g.prints(t, "systemctl show --value --property NRestarts berth-agent", `^0$`)
		})
		s.start()
		t.Run("every service comes back with the servers", func(t *testing.T) {
			g.reaches(t, g.office, private()...)
			g.prints(t, noFailedUnit, `^running$`)
		})
	})

	s.run("echo 'ranges: [{name: boxes, ports: 7300-7399, allow: [10.1.0.0/24], managedBy: docker}]' | berth apply -f -")
	t.Run("with its unit's rights, the agent follows root's Podman and a user's", func(t *testing.T) {
		g.followPodman(t, 7300, 7301)
		for _, address := range []string{guest4 + ":7300", guest4 + ":7301"} {
			g.eventually(t, "the office to reach "+address, func() error { return connect(g.office, address) })
			if connect(g.outside, address) == nil {
				t.Error("the outside reaches " + address)
			}
		}
		g.run(t, "podman stop web")
		g.await(t, "berth claims --port 7300 | wc -l", `^1$`)
	})
}
