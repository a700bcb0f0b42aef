//go:build e2e && linux

package firewall_test

import (
	"os"
	"path/filepath"
	"testing"
)

func TestARetiredNodeForwardsNothingAndStaysGuarded(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	data := filepath.Join(d.dir, "agent")
	retire := "agent retire --node n1 --data " + data
	serve(d.container(2), 80)
	_, agent := d.start(standardRanges())
	d.says("claim db --port db,host=7100 --port game,host=7000", "")
	d.says("claim box --port game,host=7101,target=80,protocol=udp --target-address 10.244.0.2", "")
	d.says("ban 198.51.100.2 --wait", "")
	serve(d.node, 7000, 7100)
	flow := d.connect(d.office, "udp 10.1.0.1:7101")
	agent.Stop()

	for range 2 {
		d.says(retire, "forwards nothing")
		if answer, err := exchange(flow); err == nil {
			t.Errorf("a flow from before still gets %q", answer)
		}
		d.closed(d.office, "udp 10.1.0.1:7101")
		d.answers(d.office, "node", "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7000")
		d.closed(d.outside, "tcp 10.1.0.1:7000", "tcp [fd01::1]:7100")
	}

	// Without any record of the table, its ranges are all that is left.
	agent = d.startAgent()
	d.answers(d.office, "container2", "udp 10.1.0.1:7101")
	agent.Stop()
	other := filepath.Join(d.dir, "other")
	must(t, os.Mkdir(other, 0o700))
	d.says("agent retire --node n1 --data "+other, "forwards nothing")
	d.closed(d.office, "udp 10.1.0.1:7101")
	d.closed(d.outside, "tcp 10.1.0.1:7100")

	d.says(retire+" --unguarded", "forwards nothing")
	d.answers(d.outside, "node", "tcp 10.1.0.1:7100")
	d.says("firewall restore --data "+data, "No rules are saved")
}
