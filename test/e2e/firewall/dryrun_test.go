//go:build e2e && linux

package firewall_test

import (
	"strings"
	"testing"

	"github.com/berth/berth/api"
)

func TestADryRunOpensNothingAndAWaitEndsWithThePortOpen(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	db := newRange("db", 7200, 7200)
	db.Nodes = api.Labels{"role": "db"}
	_, agent := d.start(append(standardRanges(), db, newRange("admin", 7300, 7300)), "--label", "role=db", "--guard-strangers")
	d.says("claim a --port p,host=7100 --wait", "enforced")
	d.says("ban 10.1.0.2 --range tools --name b --wait", "")
	serve(d.node, 7000, 7100, 7200, 7300)
	for _, c := range []struct {
		command, says, target string
		fromOffice            bool
	}{
		{"claim b --port p,host=7000", "7000/tcp on n1 would be open to anyone", "tcp 10.1.0.1:7000", false},
		{"allow a --from 198.51.100.2 --for 1h", "7100/tcp on n1 would be open to 198.51.100.2", "tcp 10.1.0.1:7100", false},
		{"bans remove b", "lets 10.1.0.2 into tools again", "tcp 10.1.0.1:7100", true},
		{"ranges remove admin", "opens 7300 to anyone", "tcp 10.1.0.1:7300", false},
		{"firewall open 7200", `range db: would open 7200 to anyone \(now: this host only\)`, "tcp 10.1.0.1:7200", false},
		{"nodes add n1 --address 10.1.0.1 --force", "range db: opens 7200 to anyone", "tcp 10.1.0.1:7200", false},
	} {
		from := d.outside
		if c.fromOffice {
			from = d.office
		}
		d.says(c.command+" --dry-run", c.says)
		d.says("nodes recover n1 --wait", "ready") // the agent has now caught up with whatever was stored
		d.closed(from, c.target)
		d.says(c.command+" --wait", "")
		d.answers(from, "node", c.target)
		d.says("firewall open --for 0", "")
	}
	// The agent registers again with its label, which brings range db back over a listener.
	d.says("nodes remove n1 --wait", "claims freed: 2")
	d.closed(d.outside, "tcp 10.1.0.1:7000", "tcp 10.1.0.1:7200")

	agent.Stop()
	if got := d.says("firewall remove --dry-run", "(?s).*")[0]; !strings.Contains(got, "range game: would open 7000-7099 to anyone") {
		t.Errorf("firewall remove --dry-run said:\n%s", got)
	}
	d.closed(d.outside, "tcp 10.1.0.1:7000")
}
