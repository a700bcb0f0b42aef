//go:build e2e && linux

package machine_test

import (
	"slices"
	"strings"
	"testing"
)

const (
	// noFailedUnit waits for the boot's end.
	noFailedUnit = "systemctl is-system-running --wait || systemctl --no-pager --full status --failed"

	breakFile = "sed -i s/managedBy/mangedBy/ /etc/berth/berth.yaml"
	mendFile  = "sed -i s/mangedBy/managedBy/ /etc/berth/berth.yaml"
)

func TestOneHost(t *testing.T) {
	g := bootWithBerth(t)
	manual := section(t, "production.md", "One host", 3)
	g.follow(t, manual...)
	g.startServices(t, "berth claim", "")
	g.addOtherPorts(t)

	step(t, "the manual's set-up lets in the office alone", func(t *testing.T) {
		g.keepsOut(t, func() { g.reaches(t, g.office, private()...) })
	})
	t.Run("the unit keeps a spare copy of the ranges", func(t *testing.T) {
		g.prints(t, "cat /var/cache/berth/ranges.json", `"7100-`)
	})
	t.Run("sudo berth claims needs no flag, and another user is told of it", func(t *testing.T) {
		g.run(t, "useradd ann; echo 'ann ALL=NOPASSWD: ALL' >/etc/sudoers.d/ann")
		g.prints(t, "sudo -u ann sudo berth claims", `files-1 .* 7100/tcp`)
		g.prints(t, "sudo -u ann sudo berth run --port http -- printenv PORT", `(?m)^71\d\d$`)
		g.prints(t, "sudo -u ann berth claims", `/var/lib/berth/admin.token; run the command with sudo`)
		g.prints(t, "berth claims --server 127.0.0.1:4780", `needs a token`)
		if token := g.run(t, "cat /var/lib/berth/admin.token"); strings.Contains(g.run(t, "berth xds bootstrap grpc"), token) {
			t.Error("a proxy's bootstrap has the admin token, which nobody gave it")
		}
	})
	t.Run("a reboot lets nobody else in", func(t *testing.T) {
		// The first rules make the kernel load modules, which a busy boot can be slow to do.
		g.write(t, "/etc/modprobe.d/slow.conf", "install nft_ct sleep 8; modprobe --ignore-install nft_ct")
		defer g.run(t, "rm /etc/modprobe.d/slow.conf")
		g.keepsOut(t, func() {
			g.reboot(t)
			g.reaches(t, g.office, private()...)
		})
		g.prints(t, noFailedUnit, `^running$`)
	})
	t.Run("Docker stays stopped, and is followed once it is started", func(t *testing.T) {
		started := "systemctl show --value --property ExecMainStartTimestampMonotonic docker"
		before := g.run(t, started)
		g.run(t, "systemctl stop docker")
		g.await(t, "berth doctor; systemctl is-active docker", `docker.service is stopped|\bactive$`)
		// A new Berth looks at Docker before it is ready.
		g.run(t, "systemctl restart berth")
		g.prints(t, started+"; systemctl is-active docker.socket docker.service", `^(0|`+before+`)\nactive\ninactive$`)
		g.run(t, "systemctl start docker; docker rename db database")
		g.await(t, "berth claims", `docker\.database\.`)
		g.prints(t, "nft list set inet berth docker_cgroup", `"system.slice/docker.service"`)
		// What Docker's unit writes is no damage to the table.
		if out := g.run(t, "berth doctor || true; journalctl -b -u berth"); strings.Contains(out, "other_ports_close_late") || strings.Contains(out, "built it anew") {
			t.Errorf("with the drop-in, Berth says:\n%s", out)
		}
	})
	t.Run("with a broken file, the last good rules are in force", func(t *testing.T) {
		g.run(t, breakFile)
		g.prints(t, "berth doctor || echo status $?", `(?s)berth.yaml:\d+.*mangedBy.*file_broken.*status 1`)
		// From here until the file is mended, no agent runs.
		g.run(t, "systemctl stop berth")
		g.closesOnlyTheStray(t, func() { g.startStray(t) })
		g.keepsOut(t, func() {
			g.closesOnlyTheStray(t, func() { g.reboot(t) })
			g.await(t, "docker ps", `5432->80`)
			g.reaches(t, g.office, plainPort)
			g.prints(t, "berth doctor", `file_broken`)
		})
		for _, verb := range []string{"reload", "stop", "start"} {
			g.prints(t, "systemctl "+verb+" nftables; berth firewall show", `db +5432`)
		}
		g.keepsOut(t, func() {
			// Docker's rules were flushed too.
			g.closesOnlyTheStray(t, func() { g.run(t, "systemctl restart docker") })
			// systemd's default is to give up after five.
			g.await(t, "systemctl show --value --property NRestarts berth", `^([6-9]|\d\d+)$`)
			g.run(t, mendFile)
			g.reaches(t, g.office, private()...)
		})
	})
	t.Run("without berth-firewall.service, the probes get in", func(t *testing.T) {
		g.run(t, breakFile+"; systemctl mask berth-firewall")
		answers := g.probed(func() {
			g.reboot(t)
			g.await(t, "docker ps", `5432->80`)
			g.reaches(t, g.office, plainPort, containerPort)
		}, private()...)
		for _, address := range addresses(plainPort, containerPort) {
			if !slices.Contains(answers, address+" open") {
				t.Errorf("the probes missed that %s was open; they saw %q", address, answers)
			}
		}
		g.run(t, mendFile+"; systemctl unmask berth-firewall; systemctl start berth nginx")
	})

	t.Run("a package's upgrade, and beginning a cluster, restart no workload", func(t *testing.T) {
		const workload = "pgrep -u www-data -f 'httpd -f -p 7100'"
		g.await(t, workload, `^\d+$`)
		before := g.run(t, workload)
		g.prints(t, "dpkg -i berth_*.deb", `upgraded berth up`)
		g.prints(t, "berth up --cluster", `now listens for other hosts`)
		g.prints(t, "berth servers; berth invite", `(?s)leader.*berth_invite_`)
		g.prints(t, "berth doctor | grep -c program_replaced || true; systemctl is-active berth; "+workload, `^0\nactive\n`+before+`$`)
	})

	g.write(t, "/etc/systemd/system/site.service", "[Service]\nExecStart=/bin/busybox httpd -f -p ${BERTH_PORT_HTTP}")
	g.run(t, "install -D -m 644 -t /etc/systemd/system/site.service.d /usr/share/doc/berth/berth-claim.conf; systemctl daemon-reload")
	t.Run("a service whose claim is refused does not start", func(t *testing.T) {
		g.write(t, "/etc/berth/claims/site.env", "OPTIONS=--port http,host=7160")
		g.prints(t, "systemctl start site || systemctl is-active site", `\ninactive$`)
		g.await(t, "journalctl -u berth-claim@site", `7160.*plain`)
	})
	t.Run("services with the drop-in outlast the package", func(t *testing.T) {
		g.write(t, "/etc/berth/claims/site.env", "OPTIONS=--port http,host=7170")
		g.run(t, "systemctl start site")
		g.reaches(t, g.office, 7170)
		g.run(t, "systemctl stop site")
		g.await(t, "test -e /run/berth-claims/site || berth claims --port 7170 -o json", `"items": \[\]`)

		g.follow(t, section(t, "production.md", "Remove it", 1)...)
		g.keepsOut(t, func() {
			g.run(t, "systemctl is-active nginx; systemctl restart nginx; systemctl start site")
			g.reaches(t, g.office, dropInPort)
		})
		g.await(t, "ss -ltn", `:7170 `)
	})
}
