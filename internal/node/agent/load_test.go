//go:build linux || darwin

package agent

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/control/store"
	"github.com/berth/berth/internal/node/firewall"
)

// copied is a store that its server takes for a copy.
type copied struct{ *store.Store }

func (copied) Directory() string { return "another" }

// reading is a kernel that reads the run directory's state at each change of claims.
type reading struct {
	*running
	path string
	had  []int
}

func (k *reading) Update(removed, put []api.Claim) error {
	k.had = append(k.had, len(must(readState(k.path))(k.t).View.Claims))
	return k.running.Update(removed, put)
}

func TestTheStateIsWrittenBeforeTheKernel(t *testing.T) {
	a, kernel := following(t, Config{})
	k := &reading{running: kernel, path: a.journal.runPath}
	a.kernel = k
	claims := api.Objects{Claims: []api.Claim{{Name: "a", Node: "n1", Ports: []api.Port{{HostPort: 17000}}}}}
	a.apply(api.Event{Type: api.EventChange, Revision: 2, Objects: claims})
	a.apply(api.Event{Type: api.EventChange, Revision: 3, Removed: claims})
	if !slices.Equal(k.had, []int{1, 0}) {
		t.Errorf("at a claim and at its release, the file had %v claims", k.had)
	}
}

func TestTheJournalIsRewrittenOnceItOutgrowsTheState(t *testing.T) {
	a, _ := following(t, Config{})
	const events = 100
	for i := range events {
		c := api.Claim{Name: "a", Labels: api.Labels{"k": strings.Repeat("v", 60000+i)}}
		a.apply(api.Event{Type: api.EventChange, Revision: int64(i + 1), Objects: api.Objects{Claims: []api.Claim{c}}})
	}
	s, size := must(readState(a.journal.runPath))(t), must(os.Stat(a.journal.runPath))(t).Size()
	if s.View.Revision != events || len(s.View.Claims) != 1 || size > 2<<20 || len(a.journal.unsaved.text) > 2<<20 {
		t.Errorf("read back revision %d and %d claims from %d bytes", s.View.Revision, len(s.View.Claims), size)
	}
}

func TestARunDirectoryThatTakesNoFileDelaysNoRule(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := startOn(t, cfg, host{runDir: os.DevNull}).awaitReady()
	fixed(t, s, "a", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	r.logs("cannot keep the state in the run directory")
}

func TestARunFileThatMissedAChangeIsRemoved(t *testing.T) {
	a, _ := following(t, Config{})
	check(t, a.journal.run.Close()) // so that the next write fails
	a.apply(api.Event{Type: api.EventChange, Revision: 2, Objects: api.Objects{Bans: []api.Ban{{Name: "b", From: []api.Source{"192.0.2.9"}}}}})
	if s, err := readState(a.journal.runPath); err == nil {
		t.Errorf("the next agent would start from revision %d, without the ban", s.View.Revision)
	}
}

// Only the run directory knows that the grant was removed, the range narrowed, a ban made and 17005 claimed.
func TestTheRunDirectoryOutlastsALostOrOlderDataDirectory(t *testing.T) {
	t.Parallel()
	for _, data := range []string{"lost", "older"} {
		t.Run(data, func(t *testing.T) {
			t.Parallel()
			s, cfg := cluster(t)
			r := start(t, cfg).awaitReady()
			fixed(t, s, "a", 17000)
			grant(t, s, "a", time.Hour)
			r.decides(17000, firewall.ReasonClaimed)
			h, path := r.leave(), filepath.Join(cfg.DataDir, stateFile)
			backup, older := must(s.Registry.Backup(t.Context()))(t), must(os.ReadFile(path))(t)
			r = startOn(t, cfg, h).awaitReady()
			check(t, s.Client.RemoveGrant(t.Context(), "a"))
			must(s.Client.PutBan(t.Context(), api.Ban{Name: "b", From: []api.Source{"203.0.113.7"}}))(t)
			s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
			fixed(t, s, "later", 17005)
			awaitConfirmation(t, s)
			h = r.leave()

			check(t, os.Remove(path))
			if data == "older" {
				check(t, os.WriteFile(path, older, 0o600))
			}
			s = replace(t, s, restored(t, backup))
			r = startOn(t, cfg, h).awaitReady()
			awaitNode(t, s, "the report", func(n api.Node) bool { return keeps("default")(n) && n.Status.KeptBans == "b" })
			r.decides(17000, firewall.ReasonSource)
			if names := claimNames(t, s); !slices.Equal(names, []string{"a", "later"}) {
				t.Errorf("the claims are %v", names)
			}
		})
	}
}

func TestATableWithoutAStateIsLeftAloneUntilAnAdminSaysOtherwise(t *testing.T) {
	t.Parallel()
	for _, data := range []string{"empty", "restored", "copied"} {
		t.Run(data, func(t *testing.T) {
			t.Parallel()
			s, cfg := cluster(t)
			start(t, cfg).awaitReady().stop()
			switch data {
			case "empty":
				s = replace(t, s, nil)
			case "restored":
				s = replace(t, s, restored(t, must(s.Registry.Backup(t.Context()))(t)))
			default:
				s = replace(t, s, copied{s.Store.(*store.Store)})
			}
			cfg.DataDir = t.TempDir()
			r := startOn(t, cfg, tableOf(officeRange())).awaitReady()
			s.AddRange(t, "default", "17000-17099", "10.1.0.0/24")
			for range 2 {
				r.logs("berth nodes recover n1 --force")
				awaitConfirmation(t, s)
				awaitNode(t, s, "the report", keeps("default"))
				awaitNode(t, s, "the warning", func(n api.Node) bool {
					return len(n.Status.Notices) == 1 && n.Status.Notices[0].Cause == api.CauseTableUnknown
				})
				r.until("the table to be as it was", func() bool { return r.installs == 0 })
				r = startOn(t, cfg, r.leave()).awaitReady()
			}
			must(s.Client.RecoverNode(t.Context(), "n1", true))(t)
			r.decides(17000, firewall.ReasonSource)
			fixed(t, s, "next", 17000)
		})
	}
}

func TestATableWithoutAStateIsReplacedByServersThatLostNothing(t *testing.T) {
	t.Parallel()
	_, cfg := cluster(t)
	start(t, cfg).awaitReady().stop()
	cfg.DataDir = t.TempDir()
	startOn(t, cfg, tableOf(officeRange())).decides(17000, firewall.ReasonUnclaimed)
}

func TestRangesThatWereFrozenStayClosedAfterARebootWithoutFiles(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	s = replace(t, s, nil)
	awaitNode(t, s, "the report", keeps("default"))
	r.stop()
	cfg.DataDir = t.TempDir()
	start(t, cfg).awaitReady().decides(17000, firewall.ReasonSource)
}

func TestTheTableOfAnotherRunStaysUntilTheServersAreNoLooser(t *testing.T) {
	t.Parallel()
	s, cfg, r := private(t)
	ban(t, s)
	r.decides(17000, firewall.ReasonBanned)
	h := r.leave()

	s, cfg.DataDir = replace(t, s, nil), t.TempDir()
	r = startOn(t, cfg, h).awaitReady()
	s.AddRange(t, "default", "17000-17099", "any")
	awaitConfirmation(t, s)
	r.until("the table to be as it was", func() bool { return r.installs == 0 })
	s.AddRange(t, "default", "17000-17099")
	r.decides(17000, firewall.ReasonBanned)
	awaitNode(t, s, "the thaw", recovered)
	if names := claimNames(t, s); len(names) > 0 {
		t.Errorf("the other run's claims %v came along", names)
	}
}

func TestTheSavedStateOfAnotherNodeIsSetAside(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	start(t, cfg).awaitReady().stop()
	s.Stop()
	cfg.Node = "n2"
	r := start(t, cfg)
	r.logs("cannot follow the servers")
	r.until("the kernel to be left alone", func() bool { return r.installs == 0 })
	must(os.Stat(filepath.Join(cfg.DataDir, stateFile+".old")))(t)
}

func TestWhatFormat1KeptStaysFrozen(t *testing.T) {
	path := filepath.Join(t.TempDir(), stateFile)
	check(t, os.WriteFile(path, []byte(`{"format":1,"node":{"name":"n1"},"stamp":7,"view":{"epoch":"e","revision":5},`+
		`"keptRanges":{"db":{"name":"db","ports":"5432"}},"keptBans":{"b":{"name":"b","from":["192.0.2.9"]}}}`+"\n"+`{"type":"change","revision":6,"stamp":8}`), 0o600))
	s := must(readState(path))(t)
	if ranges := s.savedRanges().Ranges; len(ranges) != 1 || s.Frozen.BanNames() != "b" || s.View.Position() != (api.Position{Epoch: "e", Timeline: "e", Revision: 6}) {
		t.Errorf("read %+v", s)
	}
}
