//go:build e2e && linux

package firewall_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/google/nftables"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/testkit/lab"
)

// loseTable does to the kernel what a reboot does.
func (s *site) loseTable() { s.nft("flush ruleset") }

func TestRestoreLoadsTheSavedRulesWithoutForwards(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	restore := "firewall restore --data " + d.dir
	d.says(restore, "No rules are saved")
	serve(d.container(2), 80)
	server, agent := d.start(standardRanges())
	d.says("claim db --port db,host=7100 --port game,host=7000", "")
	d.says("claim box --port http,host=7101,target=80 --target-address 10.244.0.2", "")
	d.says("ban 198.51.100.2 --wait", "")
	serve(d.node, 7000, 7100, 7101, 7102)
	d.says(restore, "already")
	agent.Stop()
	server.Stop()

	restored := func() {
		t.Helper()
		d.answers(d.office, "node", "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7000")
		d.closed(d.office, "tcp 10.1.0.1:7101", "tcp 10.1.0.1:7102")
		d.closed(d.outside, "tcp 10.1.0.1:7000", "tcp [fd01::1]:7100")
	}
	d.loseTable()
	d.says(restore, "Loaded")
	restored()

	// The agent takes over from its state, and not from the restored table.
	agent = d.startAgent()
	agent.Await("applied the saved state")
	d.answers(d.office, "container2", "tcp 10.1.0.1:7101")
	agent.Stop()

	// Either file alone keeps the ranges closed.
	ranges := filepath.Join(d.dir, "agent", "ranges.json")
	must(t, os.Rename(ranges, ranges+".away"))
	d.loseTable()
	d.says(restore, "Loaded")
	restored()
	must(t, os.Rename(ranges+".away", ranges))
	d.file("agent/agent-state.jsonl", "{torn")
	d.loseTable()
	if _, err := d.node.Output(d.berth, strings.Fields(restore)...); err == nil || !strings.Contains(err.Error(), "agent-state.jsonl") {
		t.Errorf("with a torn state: %v", err)
	}
	d.closed(d.outside, "tcp 10.1.0.1:7100", "tcp 10.1.0.1:7102")

	d.says("firewall remove --data "+d.dir, "Removed")
	d.says(restore, "No rules are saved")
	d.answers(d.outside, "node", "tcp 10.1.0.1:7100")
}

func TestTheUnitsRangesOutlastTheirData(t *testing.T) {
	t.Parallel()
	d := newDeployment(t)
	// asUnit runs berth with directories of its own in the places of the unit's.
	asUnit := func(command string) []string {
		return []string{"--mount", "sh", "-ec", `mkdir -p "$0/lib" "$0/cache/berth"; mount --bind "$0/lib" /var/lib; mount --bind "$0/cache" /var/cache
			STATE_DIRECTORY=/var/lib/berth CACHE_DIRECTORY=/var/cache/berth exec "$1" ` + command, d.dir, d.berth}
	}
	unshare, data := lab.Peer(t, "unshare"), filepath.Join(d.dir, "lib", "berth")
	d.startServer(standardRanges()...)
	agent := d.node.Start(unshare, asUnit("agent --node n1 --address "+node4)...)
	agent.Await("agent ready")
	agent.Stop()
	serve(d.node, 7100)
	reboot := func() {
		d.loseTable()
		_, _ = d.node.Output(unshare, asUnit("firewall restore")...) // it also tells of what is damaged
	}

	for _, name := range []string{"ranges.json", "agent-state.jsonl"} {
		must(t, os.Truncate(filepath.Join(data, "agent", "n1", name), 0))
	}
	reboot()
	d.closed(d.outside, "tcp 10.1.0.1:7100")
	must(t, os.RemoveAll(data))
	reboot()
	d.closed(d.outside, "tcp 10.1.0.1:7100")

	d.node.Run(unshare, asUnit("firewall remove")...)
	reboot()
	d.answers(d.outside, "node", "tcp 10.1.0.1:7100")
}

// BenchmarkTargetRestore times "berth firewall restore" from its start until the
// kernel has the table, with 10,000 claims and 100,000 bans saved. The baseline
// is a whole run of "berth version". Both are medians of 15. Target: 3 or less.
func BenchmarkTargetRestore(b *testing.B) {
	d := newDeployment(b)
	server, agent := d.start([]api.Range{newRange("game", 10000, 29999, "any"), standardRanges()[1]})
	for i := range 10000 {
		d.put(claim(fmt.Sprint("c", i), "", api.Port{Name: "p", HostPort: api.HostPort(10000 + i)}))
	}
	var list strings.Builder
	for i := range 100000 {
		fmt.Fprintln(&list, nthSource(12, i))
	}
	d.says("ban --wait=100s -f "+d.file("list", list.String()), "")
	agent.Stop()
	server.Stop()
	var conn *nftables.Conn
	must(b, d.node.Do(func() (err error) {
		conn, err = nftables.New(nftables.AsLasting())
		return err
	}))
	defer func() { _ = conn.CloseLasting() }()
	for b.Loop() {
		var versions, closings, wholes []time.Duration
		for range 15 {
			d.loseTable()
			began := time.Now()
			d.node.Run(d.berth, "version")
			versions, began = append(versions, time.Since(began)), time.Now()
			restore := d.node.Start(d.berth, "firewall", "restore", "--data", d.dir)
			for tables := []*nftables.Table(nil); len(tables) == 0 && time.Since(began) < lab.Patience; tables, _ = conn.ListTables() {
				time.Sleep(200 * time.Microsecond)
			}
			closings = append(closings, time.Since(began))
			if restore.Wait() != 0 {
				b.Fatal(restore.Output())
			}
			wholes = append(wholes, time.Since(began))
		}
		b.ReportMetric(percentile(versions, 50).Seconds()*1000, "ms-version")
		b.ReportMetric(percentile(closings, 50).Seconds()*1000, "ms-closed")
		b.ReportMetric(percentile(wholes, 50).Seconds()*1000, "ms-whole")
		b.ReportMetric(float64(percentile(closings, 50))/float64(percentile(versions, 50)), "ratio")
	}
}
