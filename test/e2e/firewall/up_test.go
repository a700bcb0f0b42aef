//go:build e2e && linux

package firewall_test

import (
	"os"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/berth/berth/internal/testkit/lab"
)

const officeOnly = "ranges: [{name: tools, ports: 7100-7199, allow: [10.1.0.0/24]}]\n"

func TestUpEnforcesUnasked(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	file := d.file("berth.yaml", officeOnly+`workloads: [{name: w, command: [sleep, "600"], ports: ["p,range=tools"]}]`)
	d.node.Start(d.berth, "up", "-f", file, "--data", d.dir).Await("The firewall is on")
	serve(d.node, 7100)
	d.connect(d.office, "tcp 10.1.0.1:7100")
	d.closed(d.outside, "tcp 198.51.100.1:7100")
}

func TestUpStartsNothingWhereItCannotEnforce(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	data := filepath.Join(d.dir, "state")
	up := d.node.Start(lab.Peer(t, "setpriv"), "--bounding-set=-net_admin", d.berth, "up", "-f", d.file("berth.yaml", officeOnly), "--data", data)
	if status := up.Wait(); status != 1 || !regexp.MustCompile(`(?s)CAP_NET_ADMIN.*sudo.*--firewall=false`).MatchString(up.Output()) {
		t.Errorf("status %d, output:\n%s", status, up.Output())
	}
	if _, err := os.Stat(data); err == nil {
		t.Error("it has made its data directory")
	}
}
