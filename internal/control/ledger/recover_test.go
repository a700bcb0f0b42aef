package ledger

import (
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/berth/berth/api"
)

// holdings is what a node's agent would report now.
func (w *world) holdings(name string) api.Report {
	claims, _ := w.state.NodeClaims(name, "").Next(1000, api.ClaimFilter{})
	n, _ := w.state.Node(name)
	return api.Report{ID: w.uid(), Node: &n, History: w.state.History(w.revision), Claims: claims}
}

func (w *world) recover(name string, report api.Report) Step {
	return w.state.AgentReport(Receipt{Report: report, NodeName: name, Caller: api.Token{Role: api.RoleNode}, Now: w.now, Head: w.revision})
}

func (w *world) report(name string, report api.Report) {
	w.t.Helper()
	report, err := NormalizeReport(name, report)
	w.must(err)
	w.must(w.steps(func() Step { return w.recover(name, report) }))
}

func (w *world) reportHoldings(name string, claims ...api.Claim) {
	w.t.Helper()
	w.must(w.steps(func() Step { return w.state.AdapterReport(name, claims, w.now) }))
}

func (w *world) recoverNode(name string, force bool) error {
	return w.decide(func(b *Batch) Decision { return b.RecoverNode(name, force) }).Err
}

func TestAReportBringsARestoredNodeUpToDate(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "kept", "x")
	w.claim("101", "ended", "x")
	w.claim("102", "moved", "x")
	restore := w.backUp()
	w.release("ended")
	w.release("moved")
	w.claim("100", "kept", "x", `{"targetAddress":"10.9.0.1"}`)
	w.claim("103", "new", "x")
	w.claim("100", "moved", "x", `{"node":"n2"}`)
	w.must(w.putNode(api.Node{Name: "n3", Address: netip.MustParseAddr("10.0.0.3")}))
	w.claim("100", "third", "x", `{"node":"n3"}`)
	reports := []api.Report{w.holdings("n3"), w.holdings("n2"), w.holdings("n1")}

	restore()
	w.refused(w.try("early", "x"), api.CodeUnavailable, "berth nodes recover n1")
	for _, report := range reports {
		w.report(report.Node.Name, report)
	}
	w.live("kept@100", "moved@100", "new@103", "third@100")
	if c, _ := w.state.Claim("kept"); !c.Forwarded() {
		t.Error("the newer target address was lost")
	}
	w.claim("101 102 104", "next", "x", "y", "z")

	w.release("new")
	w.report("n1", reports[2])
	w.live("kept@100", "moved@100", "next@101 102 104", "third@100")
}

func TestAReportThatIsOlderThanTheBackupFreesNothing(t *testing.T) {
	w := newWorld(t, "default=100-109")
	old := w.holdings("n1")
	w.claim("100", "unseen", "x")
	w.backUp()()
	w.report("n1", old)
	w.live("unseen@100")
}

func TestAReportAfterTheOperatorLiftedTheFence(t *testing.T) {
	w := newWorld(t, "default=100-109")
	restore := w.backUp()
	w.claim("100", "lost", "x")
	saved := w.claim("101", "name", "x")
	report := w.holdings("n1")
	restore()
	w.must(w.recoverNode("n1", false))
	w.must(w.recoverNode("n2", false))
	w.claim("100", "regranted", "x")
	w.claim("100", "name", "x", `{"node":"n2"}`)
	w.report("n1", report)
	w.live("name@100", "name.recovered-"+saved.UID+"@101", "regranted@100")
}

func TestALargeReportTakesSeveralCommits(t *testing.T) {
	w := newWorld(t, "default=1000-1999")
	restore := w.backUp()
	for i := range 200 {
		w.must(w.try(fmt.Sprint("c", i), "x"))
	}
	report := w.holdings("n1")
	restore()
	w.report("n1", report)
	w.claim("1200", "next", "x")
}

func TestAReportWithoutARestoreChangesNothing(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "a", "x")
	report := w.holdings("n1")
	w.release("a")
	w.report("n1", report)
	w.live()
}

func TestOnlyTheBackupsOwnNodesMayReportLongAfterARestore(t *testing.T) {
	w := newWorld(t, "default=100-109")
	restore := w.backUp()
	late := api.Node{Name: "n3", Address: netip.MustParseAddr("10.0.0.3")}
	w.must(w.putNode(late))
	w.claim("100", "known", "x")
	w.claim("100", "unknown", "x", `{"node":"n3"}`)
	known, unknown := w.holdings("n1"), w.holdings("n3")
	restore()
	w.wait(2 * time.Hour)
	w.refused(w.steps(func() Step { return w.recover("n3", unknown) }), api.CodeClaimConflict, "too late")
	w.report("n1", known)
	w.live("known@100")
}

func TestALateReportOfLostDataNeedsAnAdmin(t *testing.T) {
	lost := newWorld(t, "default=100-109")
	lost.claim("100", "live", "x")
	report := lost.holdings("n1")
	report.ID, report.Epoch, report.History = "r1", "other", api.History{{ID: "t", Epoch: "other", Until: lost.revision}}

	w := newWorld(t, "default=100-109")
	step := func(role api.Role, report api.Report) func() Step {
		return func() Step {
			return w.state.AgentReport(Receipt{Report: report, NodeName: "n1", Caller: api.Token{Role: role}, Now: w.now, Head: w.revision})
		}
	}
	w.commit(nil, w.state.BeginTimeline("start", w.revision, "", w.now))
	w.wait(2 * time.Hour)
	for range 2 {
		w.refused(w.steps(step(api.RoleNode, report)), api.CodeClaimConflict, "berth nodes recover n1")
		w.reportHoldings("n1") // nor can an adapter vouch for it
	}
	w.refused(w.try("early", "x"), api.CodeUnavailable, "berth nodes recover n1")
	w.must(w.state.Incomplete(w.now)) // nor can it keep proxies waiting
	w.live()

	w.must(w.recoverNode("n1", false))
	w.must(w.steps(step(api.RoleNode, report)))
	w.claim("101", "next", "x")
	w.live("live@100", "next@101")
}

func TestATTLStandsStillUntilItsNodeHasRecovered(t *testing.T) {
	w := newWorld(t, "default=100-109")
	w.claim("100", "brief", "x", `{"ttl":"10s"}`)
	report := w.holdings("n1")
	w.backUp()()
	for lease := range w.state.Leases() {
		t.Errorf("the ttl of %s runs on a node that is recovering", lease.Name)
	}
	w.report("n1", report)
	for lease := range w.state.Leases() {
		w.decide(func(b *Batch) Decision { return b.Expire(lease) })
	}
	w.live()
}

func TestOnlyAnAgentThatFindsTheDataCurrentLiftsAFence(t *testing.T) {
	w := newWorld(t, "default=100-109")
	heartbeat := func(current bool) {
		w.must(w.decide(func(b *Batch) Decision { return b.Heartbeat("n1", api.Heartbeat{Agent: "agent"}, current) }).Err)
	}
	w.setStatus(func(s *api.NodeStatus) { s.AgentIdentity = &api.AgentIdentity{ID: "agent"} })
	heartbeat(true)
	w.commit(nil, w.state.AwaitAgents())
	heartbeat(false)
	w.refused(w.try("a", "x"), api.CodeUnavailable, "n1")
	heartbeat(true)
	w.claim("100", "a", "x")
}

func TestProxiesWaitForTheNodesWhoseTokensCameBeforeTheRanges(t *testing.T) {
	w := newWorld(t)
	addToken := func(node string) {
		w.must(w.steps(func() Step {
			return w.state.PutToken(api.Token{Name: "agents", Role: api.RoleNode, Nodes: []string{node}, Secret: node, Created: w.now}, true)
		}))
	}
	addToken("n3")
	w.must(w.apply(api.Apply{Ranges: w.ranges("default=100-109")}))
	w.refused(w.reloaded().Incomplete(w.now), api.CodeUnavailable, "node n3")
	w.must(w.state.Incomplete(w.now.Add(2 * time.Minute))) // it may never come
	w.must(w.putNode(api.Node{Name: "n3", Address: netip.MustParseAddr("10.0.0.3")}))
	w.must(w.state.Incomplete(w.now))

	t.Log("a node that is added to a working cluster keeps nobody waiting")
	addToken("n4")
	w.must(w.state.Incomplete(w.now))

	t.Log("a shared token names no node, so its agents get a few seconds")
	w = newWorld(t)
	addToken(api.AnyNode)
	w.must(w.apply(api.Apply{Ranges: w.ranges("default=100-109")}))
	w.refused(w.state.Incomplete(w.now), api.CodeUnavailable, "agents")
	w.must(w.state.Incomplete(w.now.Add(10 * time.Second)))
}

func TestAReportedClaimWhoseNumberIsTakenIsSaidToHaveEnded(t *testing.T) {
	lost := newWorld(t, "default=100-109")
	lost.claim("100", "first", "x")
	report := lost.holdings("n1")
	report.ID, report.Epoch, report.History = "r1", "other", api.History{{ID: "t", Epoch: "other", Until: lost.revision}}
	w := newWorld(t, "default=100-109")
	w.claim("100", "second", "x")
	report.Claims[0].UID = "lost"
	var displaced []api.Claim
	w.must(w.steps(func() Step {
		step := w.state.AgentReport(Receipt{Report: report, NodeName: "n1", Caller: api.Token{Role: api.RoleAdmin}, Now: w.now, Head: w.revision})
		displaced = append(displaced, step.Displaced...)
		return step
	}))
	if len(displaced) != 1 || displaced[0].Name != "first" {
		t.Errorf("displaced %+v", displaced)
	}
}

func TestANodeIsBelievedOnceInATimeline(t *testing.T) {
	w := newWorld(t, "default=100-109")
	lost := func(name string, number api.HostPort) api.Report {
		report, err := NormalizeReport("n1", api.Report{ID: name, Epoch: "other", Revision: 9, Claims: []api.Claim{{Name: name, UID: name, Node: "n1", Ports: []api.Port{{HostPort: number}}}}})
		w.must(err)
		return report
	}
	w.commit(nil, w.state.BeginTimeline("start", w.revision, "", w.now))
	w.report("n1", lost("first", 100))
	w.refused(w.steps(func() Step { return w.recover("n1", lost("second", 101)) }), api.CodeClaimConflict, "too late")
	w.live("first@100")
	w.commit(nil, w.state.BeginTimeline("restart", w.revision, "", w.now))
	w.report("n1", lost("second", 101))
	w.live("first@100", "second@101")
}

func TestAPageOfAReportFreesOnlyClaimsOfItsOwnNames(t *testing.T) {
	w := newWorld(t, "default=100-109")
	for i, name := range []string{"a", "b", "c", "d", "e"} {
		w.claim(fmt.Sprint(100+i), name, "x")
	}
	restore := w.backUp()
	w.release("b")
	w.release("e")
	first := w.holdings("n1")
	first.ID = "paged"
	last := first
	first.Claims, first.More = first.Claims[:2], true
	last.Claims, last.After = last.Claims[2:], "c"

	restore()
	w.report("n1", first)
	w.live("a@100", "c@102", "d@103", "e@104")
	w.refused(w.try("early", "x"), api.CodeUnavailable, "has not yet reported")
	w.reportHoldings("n1") // an adapter knows nothing of the pages
	w.refused(w.try("early", "x"), api.CodeUnavailable, "has not yet reported")
	w.report("n1", last)
	w.live("a@100", "c@102", "d@103")
}

func TestAReportIsNoRepeatBecauseTheBackupHasItsID(t *testing.T) {
	w := newWorld(t, "default=100-109")
	earlier := w.holdings("n1")
	w.report("n1", earlier)
	restore := w.backUp()
	w.claim("100", "since", "x")
	report := w.holdings("n1")
	report.ID = earlier.ID
	restore()
	w.report("n1", report)
	w.live("since@100")
}

func TestAHolderIsNotToldOfAReleaseWhileItsClaimMayBeLost(t *testing.T) {
	for name, event := range map[string]recoveryEvent{"restored": backupRestored, "copied": dataCopied, "refused": reportRefused, "receiving": reportBegan} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(t, "default=100-109")
			renew := func() error { return w.try("lost", "x", `{"uid":"lost"}`) }
			w.refused(renew(), api.CodeClaimConflict, "has been released")
			n := w.state.nodes["n1"].nodeRecord
			n.move(event)
			w.commit(nil, Txn{Writes: []Record{{Key: Key{KindNode, "n1"}, Value: encode(n)}}})
			w.refused(renew(), api.CodeUnavailable, "berth nodes recover n1")
		})
	}
}
