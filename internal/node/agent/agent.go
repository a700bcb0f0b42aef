// Package agent looks after one node: it registers it, follows its claims,
// keeps its firewall, and reports what only the node can see.
package agent

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/netip"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/client"
	"github.com/berth/berth/internal/disk"
	"github.com/berth/berth/internal/node/datapath"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/replica"
	"github.com/berth/berth/internal/node/sockets"
	"github.com/berth/berth/internal/wait"
)

// Config says which node an agent looks after, and how. What it leaves empty
// of the node's description stays as it is registered.
type Config struct {
	Client *client.Client
	Node   string
	// Address defaults to the registered one, and else to [DefaultAddress].
	Address       netip.Addr
	SecondAddress netip.Addr
	PublicAddress netip.Addr
	// Labels are added to the registered ones.
	Labels    api.Labels
	ForwardTo []netip.Prefix

	// DataDir is where the last state is kept. Empty means nowhere.
	DataDir string
	// Firewall makes the agent keep the kernel's rules.
	Firewall bool
	// GuardStrangers closes a range's numbers whatever listens on them.
	GuardStrangers bool
	// Containers has one for each engine, and is nil without any. They run for as long as the agent does.
	Containers []Containers
	// CNIResults, if set, is the directory of the container runtime's CNI
	// results. A Pod's claim is then forwarded only while that Pod has its address.
	CNIResults string
	// Sole says that no other agent can be this node's, because the server is
	// in this process. The agent then takes the node over without waiting.
	Sole bool
	// GivesUpRanges says that the servers' ranges come from this host's own file,
	// so that they replace any others, also after lost data.
	GivesUpRanges bool
	// Window, if set, is opened once the saved state is in force.
	Window *Window
	// Spares, if set, names the claims that are about to pass to another process, and so are not freed with their last.
	Spares func(name, uid string) bool
	// CAFile and Relay are passed on to local commands; see [ReadLocal].
	CAFile, Relay string
	// LocalServers, if set, are passed on in place of the client's.
	LocalServers []string
	// Log defaults to discarding.
	Log *slog.Logger
	// Ready, if set, is called once: when the node is registered, its rules
	// are in force, and the servers know its unmanaged listeners.
	Ready func()
	// Guarding, if set, is called once, as soon as the node's rules are in force.
	// With saved rules, that is before any server has answered.
	Guarding func()
	// Refused, if set, is called when the kernel has refused the same rules
	// several times in a row. The agent keeps trying.
	Refused func(error)
}

// Validate checks the description of the node.
func (c Config) Validate() error {
	_, err := c.describe(api.Node{}).Normalize()
	return err
}

// kernel is what the agent needs of a [nft.Kernel].
type kernel interface {
	Install(*firewall.Rules) error
	Update(removed, put []api.Claim) error
	UpdateAccess(firewall.Access) error
	UpdateSources(api.NamedSources) error
	Repair() error
	Altered() <-chan struct{}
	Table() (ranges []firewall.ListedRange, installed bool, err error)
	Queued() []string
	Health() (firewall.Health, error)
	RecentDrops() (firewall.RecentDrops, error)
}

// surveyInterval is how often the agent looks at the host's sockets and processes.
const surveyInterval = time.Second

type agent struct {
	Config
	kernel  kernel        // nil without a firewall
	beat    chan struct{} // asks for a heartbeat now
	changed chan struct{} // asks for one soon, to confirm a change
	dirty   chan struct{} // tells the journal that there is something to write

	// inspect looks at the data path. It is nil without a firewall.
	inspect  func() datapath.Finding
	identity api.AgentIdentity
	spool    *spool
	// rangesChanged has the next heartbeat look for listeners in the new ranges first.
	rangesChanged atomic.Bool

	mu    sync.Mutex // guards the fields below, and orders changes to the kernel
	known replica.State
	// hasState is true once known is in force, saved or fresh; live once it is fresh.
	hasState, live bool
	journal        journal
	// marked is set once the run directory has [disk.RulesLoaded].
	marked bool
	// tableRanges are those that the kernel's table guarded at the start.
	tableRanges []api.Range
	// lossReport is the ID of the last report that brought lost data.
	lossReport string
	// challenged is when the agent began to ask for a node that has another.
	challenged time.Time
	rules      *firewall.Rules
	clock      serverClock
	// bans are those that the rules have, by name.
	bans map[string]api.Ban
	// containers has the targets of the host's containers, by name.
	containers map[string]api.Claim
	lockout    lockout
	// programs has those of the listeners that the lock-out guard saw last.
	programs map[sockets.Socket]sockets.Program
	// reached is when the last heartbeat that got through began.
	reached   time.Time
	podCheck  podCheck
	unmanaged api.PortSet
	problem   string
	dataPath  datapath.Finding
	warned    map[string]string // the last warning on each topic
}

// Run runs an agent until ctx ends, and then returns nil. It fails at its
// start, or if the node has another agent. Other trouble is logged, and leaves
// the rules as they are.
func Run(ctx context.Context, cfg Config) error {
	if err := cfg.Validate(); err != nil {
		return err
	}
	a := newAgent(cfg)
	if cfg.Firewall {
		k, err := nft.Open(a.Log)
		if err != nil {
			return err
		}
		defer k.Close()
		a.kernel = k
		a.inspect = datapath.Inspect
	}
	return a.run(ctx)
}

func newAgent(cfg Config) *agent {
	cfg.Log = cmp.Or(cfg.Log, slog.New(slog.DiscardHandler))
	if cfg.DataDir != "" {
		cfg.DataDir, _ = filepath.Abs(cfg.DataDir) // without a working directory, load fails
	}
	return &agent{
		Config:   cfg,
		identity: newIdentity(),
		spool:    newSpool(cfg.DataDir),
		beat:     make(chan struct{}, 1),
		changed:  make(chan struct{}, 1),
		dirty:    make(chan struct{}, 1),
		known:    replica.State{Node: cfg.describe(api.Node{})},
		journal:  journal{runPath: filepath.Join(RunDir(), localName("state", ".jsonl"))},
		bans:     map[string]api.Ban{},
		lockout:  lockout{held: map[api.HostPort]hold{}},
		warned:   map[string]string{},
		clock:    serverClock{uptime: uptime},
	}
}

func (a *agent) run(ctx context.Context) error {
	ctx = client.AsAgent(ctx)
	followContainers := a.prepareContainers(ctx)
	followPods := a.startPodCheck()
	if err := a.load(); err != nil {
		return err
	}
	a.checkDataPath()
	a.Window.open(a)
	ctx, cancel := context.WithCancel(ctx)
	var tasks sync.WaitGroup
	var refusal error
	tasks.Go(func() {
		defer cancel()
		refusal = a.follow(ctx)
	})
	for _, task := range []func(context.Context){a.report, a.survey, a.reap, a.repair, a.announce, a.watchDataPath, a.watchContainers, a.tryNewNumbers, followPods} {
		tasks.Go(func() { task(ctx) })
	}
	tasks.Go(func() { followContainers(ctx) })
	// The journal stops last, so that it has everything that reached the kernel.
	saving, stop := context.WithCancel(context.WithoutCancel(ctx))
	go func() {
		tasks.Wait()
		stop()
	}()
	a.save(saving)
	_ = a.journal.run.Close() // nil without a firewall
	return refusal
}

// repair puts the rules back when something else has changed them, or when
// the kernel has refused them.
func (a *agent) repair(ctx context.Context) {
	if a.kernel == nil {
		return
	}
	const quickTries = 3
	for failures := 0; ; {
		delay := time.Second
		if failures >= quickTries {
			delay = 5 * time.Second
		}
		altered := false
		select {
		case <-ctx.Done():
			return
		case <-a.kernel.Altered():
			altered = true
		case <-time.After(delay):
		}
		if err := a.repairOnce(altered); err == nil {
			failures = 0
		} else if failures++; failures == quickTries && a.Refused != nil {
			a.Refused(err)
		}
		wait.For(ctx, 100*time.Millisecond) // a program that fights back must not get a whole core
	}
}

func (a *agent) repairOnce(altered bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if !altered && a.problem == "" {
		return nil
	}
	if !a.hasState {
		return a.guardTableRanges()
	}
	err := a.kernel.Repair()
	if a.note(err); altered && err == nil {
		a.Log.Warn("another program changed the firewall table; built it anew")
	}
	return err
}

// note records the outcome of a change to the kernel. The caller holds a.mu.
func (a *agent) note(err error) {
	problem := ""
	if err != nil {
		problem = err.Error()
	}
	if err == nil {
		a.guarding()
	}
	if problem == a.problem {
		return
	}
	if a.problem = problem; err != nil {
		a.Log.Error("cannot apply the firewall rules; the old ones stay, and the agent keeps trying", "error", err)
	} else {
		a.Log.Info("the firewall rules are in force again")
	}
	wait.Wake(a.beat)
}

// guarding says that the node's rules are in force, unless that has been done. The caller holds a.mu.
func (a *agent) guarding() {
	if a.kernel != nil && !a.marked {
		err := errors.Join(os.MkdirAll(RunDir(), 0o755), disk.Replace(filepath.Join(RunDir(), disk.RulesLoaded), 0o644, nil))
		a.warn("cannot note that the rules are loaded, so Pods that wait for them do not start", err)
		a.marked = err == nil
	}
	if tell := a.Guarding; tell != nil {
		a.Guarding = nil
		tell()
	}
}

// warn logs a problem unless it is the topic's last one. Nil ends the problem.
// The caller holds a.mu.
func (a *agent) warn(topic string, err error) {
	if err == nil {
		delete(a.warned, topic)
	} else if a.warned[topic] != err.Error() {
		a.warned[topic] = err.Error()
		a.Log.Warn(topic, "error", err)
	}
}

// complain is warn for a caller that does not hold a.mu. Stopping is no problem.
func (a *agent) complain(topic string, err error) {
	if errors.Is(err, context.Canceled) {
		return
	}
	if api.CodeOf(err) == api.CodeForbidden {
		err = fmt.Errorf("%w; the agent needs a token of role node or host for node %s", err, a.Node)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.warn(topic, err)
}
