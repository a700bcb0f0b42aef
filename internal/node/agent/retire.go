package agent

import (
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/wait"
)

// stopsWithin is how long [Retire] waits for an agent to let go of the table.
const stopsWithin = 30 * time.Second

// Retire leaves in the kernel only what holds without an agent, as [Restore]
// does, or with unguarded nothing at all. It then does what [Forget] does.
func Retire(ctx context.Context, node, dataDir string, unguarded bool) error {
	if err := checkDataDir(dataDir); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, stopsWithin)
	defer cancel()
	a := newAgent(Config{Node: node, DataDir: dataDir})
	err := a.keepLastingRules()
	for errors.Is(err, firewall.ErrBusy) && wait.For(ctx, 100*time.Millisecond) {
		err = a.keepLastingRules()
	}
	// Removing the table alone would leave the flows that it has forwarded.
	if err == nil && unguarded {
		if _, err = nft.Remove(); err == nil {
			err = DiscardRules(dataDir)
		}
	}
	if err != nil {
		return err
	}
	return Forget(node, dataDir)
}

// keepLastingRules replaces the table, if there is one, and ends the flows that it no longer forwards.
func (a *agent) keepLastingRules() error {
	k, err := nft.Open(slog.Default())
	if err != nil {
		return err
	}
	defer k.Close()
	if _, installed, err := k.Table(); err != nil || !installed {
		return err
	}
	saved, err := a.readDataDir()
	if err != nil {
		return err
	}
	// The run directory still has what an earlier Forget has wiped from the data.
	a.kernel, saved.Forgotten = k, false
	s := a.stateOfTable(saved)
	if s.View.Epoch == "" {
		return k.Install(firewall.NewRules(a.known.Node, a.tableRanges, nil))
	}
	rules := s.savedRanges().rules()
	s.addLasting(rules)
	return k.Install(rules)
}
