//go:build linux || darwin

package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/proc"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/testkit/lab"
	"github.com/berth/berth/internal/testkit/servertest"
)

// running is an agent with a stand-in for the kernel, which keeps the rules in
// memory. The real kernel's tests are in test/e2e/firewall.
type running struct {
	t     *testing.T
	agent *agent
	ready chan struct{}
	stop  func()
	// host is as the agent found it.
	host host

	mu       sync.Mutex
	log      strings.Builder
	rules    *firewall.Rules
	installs int
	closed   []api.HostPort // every port that was ever closed after being open
	refuse   error
}

// host is what outlasts an agent, and not a reboot.
type host struct {
	// table is nil if the kernel has none.
	table  []firewall.ListedRange
	runDir string
}

// tableOf returns a host whose kernel guards the ranges, and that has no record of why.
func tableOf(ranges ...api.Range) (h host) {
	for _, r := range ranges {
		h.table = append(h.table, firewall.ListedRange{Guard: firewall.Guard{Name: r.Name, Ports: r.Ports}})
	}
	return h
}

// leave stops the agent, and returns the host as the next one finds it.
func (r *running) leave() host {
	r.stop()
	return host{tableOf(officeRange()).table, r.host.runDir}
}

func (r *running) Write(line []byte) (int, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.log.Write(line)
}

func (r *running) Install(next *firewall.Rules) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.rules != nil {
		r.record(r.rules.Diff(next))
	}
	r.rules = next
	r.installs++
	return r.refuse
}

func (r *running) Update(removed, put []api.Claim) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.record(r.rules.Update(removed, put))
	return r.refuse
}

func (r *running) UpdateAccess(change firewall.Access) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rules.UpdateAccess(change)
	return r.refuse
}

func (r *running) UpdateSources(next api.NamedSources) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.rules.Sources = next
	return r.refuse
}

func (r *running) record(c firewall.Change) {
	for _, e := range c.Remove {
		r.closed = append(r.closed, api.HostPort(e.Port))
	}
}

func (r *running) Table() ([]firewall.ListedRange, bool, error) {
	return r.host.table, r.host.table != nil, nil
}

func (r *running) Repair() error                              { return r.Update(nil, nil) }
func (r *running) Queued() []string                           { return nil }
func (r *running) Altered() <-chan struct{}                   { return nil }
func (r *running) Health() (firewall.Health, error)           { return firewall.Health{}, nil }
func (r *running) RecentDrops() (firewall.RecentDrops, error) { return firewall.RecentDrops{}, nil }

func start(t *testing.T, cfg Config) *running {
	t.Helper()
	return startOn(t, cfg, host{})
}

func startOn(t *testing.T, cfg Config, h host) *running {
	t.Helper()
	h.runDir = cmp.Or(h.runDir, t.TempDir())
	r := &running{t: t, ready: make(chan struct{}), host: h}
	cfg.Node, cfg.Log, cfg.Ready = cmp.Or(cfg.Node, "n1"), slog.New(slog.NewTextHandler(r, nil)), func() { close(r.ready) }
	a := newAgent(cfg)
	r.agent, a.kernel, a.journal.runPath = a, r, filepath.Join(h.runDir, "state.jsonl")
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan error)
	go func() { done <- a.run(ctx) }()
	r.stop = sync.OnceFunc(func() {
		cancel()
		if err := <-done; err != nil || t.Failed() {
			t.Errorf("the agent returned %v, and logged:\n%s", err, &r.log)
		}
	})
	t.Cleanup(r.stop)
	return r
}

// until waits for a condition on the fields of r.
func (r *running) until(what string, holds func() bool) {
	r.t.Helper()
	lab.Eventually(r.t, what, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if !holds() {
			return errors.New("not yet")
		}
		return nil
	})
}

func (r *running) awaitReady() *running {
	r.t.Helper()
	r.until("the agent to be ready", func() bool {
		select {
		case <-r.ready:
			return true
		default:
			return false
		}
	})
	return r
}

func (r *running) logs(text string) {
	r.t.Helper()
	r.until("the log to say "+text, func() bool { return strings.Contains(r.log.String(), text) })
}

func (r *running) decides(port api.HostPort, want firewall.Reason) {
	r.t.Helper()
	r.until(fmt.Sprintf("port %d to be %s", port, want), func() bool {
		return r.rules != nil && r.rules.Verdict(firewall.Packet{Source: ip("192.0.2.9"), Protocol: api.TCP, Port: port}).Reason == want
	})
}

func ip(text string) netip.Addr { return netip.MustParseAddr(text) }

func must[T any](value T, err error) func(*testing.T) T {
	return func(t *testing.T) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	must(0, err)(t)
}

func TestMain(m *testing.M) {
	dir, err := os.MkdirTemp("", "berth-run")
	if err != nil || os.Setenv("BERTH_RUN_DIR", dir) != nil {
		panic(err)
	}
	defer func() { _ = os.RemoveAll(dir) }()
	m.Run()
}

// cluster starts a server with one range, and returns an agent's configuration for it.
func cluster(t *testing.T) (*servertest.Server, Config) {
	s := servertest.Start(t)
	s.AddRange(t, "default", "17000-17099", "any")
	return s, Config{Client: s.Client, Address: ip("10.0.0.5"), DataDir: t.TempDir(), GuardStrangers: true}
}

func fixed(t *testing.T, s *servertest.Server, name string, port api.HostPort) api.Claim {
	t.Helper()
	return must(s.Client.PutClaim(t.Context(), api.Claim{Name: name, Node: "n1", Ports: []api.Port{{HostPort: port}}}))(t)
}

func awaitNode(t *testing.T, s *servertest.Server, what string, holds func(api.Node) bool) {
	t.Helper()
	lab.Eventually(t, what, func() error {
		n, err := s.Client.Node(t.Context(), "n1")
		if err == nil && !holds(n) {
			return fmt.Errorf("the node is %+v", n)
		}
		return err
	})
}

func TestRegistrationKeepsWhatAnAdminSet(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	admin := api.Node{Name: "n1", Address: ip("10.0.0.9"), PublicAddress: ip("203.0.113.5"), Labels: api.Labels{"pool": "edge", "zone": "a"},
		ForwardTo: []netip.Prefix{netip.MustParsePrefix("10.244.0.0/24")}}
	must(s.Client.PutNode(t.Context(), admin))(t)
	cfg.Address, cfg.Labels = netip.Addr{}, api.Labels{"zone": "b"}
	start(t, cfg).awaitReady()

	admin.Labels["zone"] = "b"
	if got := must(s.Client.Node(t.Context(), "n1"))(t); !sameNode(got, admin) || !got.Status.Agent || !got.Status.Firewall {
		t.Errorf("the node is %+v, want %+v with an agent", got, admin)
	}
	check(t, s.Client.DeleteNode(t.Context(), "n1"))
	awaitNode(t, s, "the removed node to return", func(n api.Node) bool { return sameNode(n, admin) })
}

func TestClaimsAreIncrementsAndLabelsSelectRanges(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	must(s.Client.PutRange(t.Context(), api.Range{Name: "edge", Ports: api.Spans{{First: 17100, Last: 17100}}, Nodes: api.Labels{"pool": "edge"}}))(t)
	r := start(t, cfg).awaitReady()
	c := fixed(t, s, "a", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	check(t, s.Client.Release(t.Context(), c.Name, c.UID))
	r.decides(17000, firewall.ReasonUnclaimed)
	r.until("no second install", func() bool { return r.installs == 1 })

	r.decides(17100, firewall.ReasonUnguarded)
	must(s.Client.PutNode(t.Context(), api.Node{Name: "n1", Address: cfg.Address, Labels: api.Labels{"pool": "edge"}}))(t)
	r.decides(17100, firewall.ReasonSource)
}

func TestSavedStateIsAppliedWithoutAServer(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	released := fixed(t, s, "released", 17001)
	check(t, s.Client.Release(t.Context(), released.Name, released.UID))
	fixed(t, s, "kept", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	s.Stop()
	r.logs("the rules stay as they are")
	r.stop()

	path := filepath.Join(cfg.DataDir, stateFile)
	saved := must(os.ReadFile(path))(t)
	check(t, os.WriteFile(path, append(saved, `{"type":"change","removed":{"claims":[{"name":"kept"`...), 0o600))
	r = start(t, cfg)
	r.decides(17000, firewall.ReasonClaimed)
	r.decides(17001, firewall.ReasonUnclaimed)
	r.stop()

	check(t, os.WriteFile(path, saved[:20], 0o600))
	r = start(t, cfg)
	r.logs("cannot follow the servers")
	r.until("the kernel to be left alone", func() bool { return r.installs == 0 })
	r.stop()
	must(os.Stat(path + ".old"))(t)

	check(t, os.WriteFile(path, []byte(`{"format":3}`), 0o600))
	cfg.Node = "n1"
	if err := Run(t.Context(), cfg); err == nil || !strings.Contains(err.Error(), "run a newer Berth") {
		t.Errorf("a newer format gave %v", err)
	}
}

func TestARevokedTokenLeavesTheRulesAlone(t *testing.T) {
	t.Parallel()
	s := servertest.StartWith(t, servertest.Options{AdminSecret: strings.Repeat("s", 32)})
	s.AddRange(t, "default", "17000-17099", "any")
	secret := s.Token(t, api.Token{Name: "n1", Role: api.RoleNode, Nodes: []string{"n1"}})
	r := start(t, Config{Client: s.ClientFor(t, secret), Address: ip("10.0.0.5")}).awaitReady()
	fixed(t, s, "a", 17000)
	r.decides(17000, firewall.ReasonClaimed)
	check(t, s.Client.RevokeToken(t.Context(), "n1"))
	r.logs("the token is unknown or has been revoked")
	r.decides(17000, firewall.ReasonClaimed)
}

func TestAKernelProblemIsReportedUntilItEnds(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	r.until("the stand-in to refuse", func() bool { r.refuse = errors.New("no memory"); return true })
	fixed(t, s, "a", 17000)
	awaitNode(t, s, "the problem", func(n api.Node) bool { return n.Status.Problem == "no memory" })
	r.until("the stand-in to recover", func() bool { r.refuse = nil; return true })
	awaitNode(t, s, "the retry", func(n api.Node) bool { return n.Status.Problem == "" })
}

func TestOnlyTheClaimsOfDeadProcessesAreFreed(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	r := start(t, cfg).awaitReady()
	child := lab.Start(t, exec.Command("sleep", "600"))
	dead, alive := must(proc.Identify(child.PID()))(t), must(proc.Identify(os.Getpid()))(t)
	foreign := dead
	foreign.Scope = "another/namespace"
	for name, p := range map[string]api.Process{"dead": dead, "alive": alive, "foreign": foreign} {
		must(s.Client.PutClaim(t.Context(), api.Claim{Name: name, Node: "n1", Ports: []api.Port{{}}, Process: &p}))(t)
	}
	child.Kill()
	r.logs("freed the claim")
	if left := must(s.Client.Claims(t.Context(), api.ClaimFilter{}))(t); len(left) != 2 || left[0].Name != "alive" || left[1].Name != "foreign" {
		t.Errorf("left: %+v", left)
	}
}

func TestAStrangersNumberIsSkipped(t *testing.T) {
	t.Parallel()
	s, cfg := cluster(t)
	stranger := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	port := api.HostPort(stranger.Addr().(*net.TCPAddr).Port)
	s.AddRange(t, "one", fmt.Sprint(port))
	cfg.GuardStrangers = false
	r := start(t, cfg).awaitReady()

	request := api.Claim{Name: "a", Node: "n1", Ports: []api.Port{{Range: "one"}}}
	if _, err := s.Client.PutClaim(t.Context(), request); api.CodeOf(err) != api.CodeRangeExhausted {
		t.Errorf("claiming the stranger's number gave %v", err)
	}
	r.decides(port, firewall.ReasonSource) // a stranger on loopback holds nothing back
	if e := must(sockets.EphemeralPorts())(t); len(e.Exposed(api.Spans{{First: port, Last: port}})) > 0 {
		r.logs("run: sysctl -w net.")
	}
	check(t, stranger.Close())
	lab.Eventually(t, "the number to be free", func() error {
		_, err := s.Client.PutClaim(t.Context(), request)
		return err
	})
}

func TestAClaimsOwnListenerIsNoStranger(t *testing.T) {
	a := newAgent(Config{Address: ip("10.0.0.5")})
	a.known.View.Claims = map[string]api.Claim{"a": {Ports: []api.Port{{HostPort: 7000, Count: 2, Protocol: api.UDP}, {Policy: api.PolicyNone}}}}
	want := []sockets.Listener{{Protocol: api.TCP, Port: 7000}, {Protocol: api.UDP, Port: 7002}}
	if got := a.unclaimed(append(slices.Clone(want), sockets.Listener{Protocol: api.UDP, Port: 7001})); !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func TestRestore(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"a live agent reports", "a restarted agent reports", "a node newer than the backup reports", "an agent without state keeps the fence"} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s, cfg := cluster(t)
			if !strings.Contains(name, "newer") {
				s.AddNode(t, "n1", "10.0.0.5")
				fixed(t, s, "old", 17001)
			}
			backup := must(s.Registry.Backup(t.Context()))(t)
			r := start(t, cfg).awaitReady()
			check(t, s.Client.Release(t.Context(), "old", ""))
			live := fixed(t, s, "live", 17000)
			r.decides(17000, firewall.ReasonClaimed)

			s.Stop()
			if strings.Contains(name, "without state") {
				cfg.DataDir = t.TempDir()
			}
			if !strings.Contains(name, "live") && !strings.Contains(name, "newer") {
				r.stop()
				r = start(t, cfg)
			}
			store := servertest.OpenStore(t)
			check(t, store.Restore(t.Context(), backup, true, func(int) {}))
			s = servertest.StartWith(t, servertest.Options{Store: store, Listen: strings.TrimPrefix(s.URL, "http://")})

			if strings.Contains(name, "without state") {
				r.awaitReady().logs("berth nodes recover n1")
				awaitNode(t, s, "the fence", func(n api.Node) bool { return n.Status.Recovering })
				return
			}
			awaitNode(t, s, "the fence to be lifted", func(n api.Node) bool { return !n.Status.Recovering })
			if claims := must(s.Client.Claims(t.Context(), api.ClaimFilter{}))(t); len(claims) != 1 || claims[0].UID != live.UID {
				t.Errorf("the restored cluster has %+v, want only %+v", claims, live)
			}
			fixed(t, s, "next", 17002)
			r.decides(17002, firewall.ReasonClaimed)
			r.until("the live port never to have closed", func() bool { return !slices.Contains(r.closed, 17000) })
		})
	}
}

func TestReadLocalFindsOnlyALiveAgent(t *testing.T) {
	t.Setenv("BERTH_RUN_DIR", t.TempDir())
	path := filepath.Join(disk.RunDirs()[0], localName("agent", ".json"))
	check(t, os.WriteFile(path, []byte(`{"node":"stale"}`), 0o644))
	if local, ok := ReadLocal(); ok {
		t.Errorf("a stale file gave %+v", local)
	}
	s, cfg := cluster(t)
	r := start(t, cfg)
	r.until("the agent's file", func() bool {
		local, _ := ReadLocal()
		return local.Node == "n1" && slices.Equal(local.Servers, []string{s.URL})
	})
	r.stop()
	if _, err := os.Stat(path); err == nil {
		t.Error("the file outlives the agent")
	}
}
