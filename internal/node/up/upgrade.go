package up

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"

	"github.com/berth/berth/internal/node/runner"
	"github.com/berth/berth/internal/version"
)

// Upgrade is a change of the program that berth up runs.
type Upgrade struct {
	// Program is the path of the new one. From and To are versions.
	Program string `json:"program"`
	From    string `json:"from"`
	To      string `json:"to"`
}

// upgrade reports whether the host is to end, so that the new program can take
// over. That one then answers the request.
func (h Host) upgrade(ctx context.Context, w watched, req reloadRequest) (leaving bool) {
	t, err := h.prepareUpgrade(ctx, w.group, req)
	if err == nil && req.DryRun {
		req.reply <- Reloaded{File: h.Path, Steps: []runner.Step{}, Upgrade: &t.Upgrade}
		return false
	}
	if err == nil {
		err = t.open(w.socket, req)
	}
	if err != nil {
		if !req.DryRun {
			h.Runner.Log.Error("the upgrade is refused, and this program goes on", "error", err)
		}
		req.reply <- Reloaded{File: h.Path, Steps: []runner.Step{}, Error: err.Error() + "\n" + goesOn()}
		return false
	}
	close(req.reply)
	h.Runner.Log.Info("upgrading", "program", t.Upgrade.Program, "from", t.Upgrade.From, "to", t.Upgrade.To)
	h.Self.noticeStops()
	if ctx.Err() != nil { // the signal came before that
		_ = t.fail(nil)
		return true
	}
	w.socket.keepPath()
	t.Address, t.Kept, t.workloads = w.address, *h.kept.Load(), w.group.Detach()
	h.Self.leave(t)
	return true
}

func goesOn() string {
	return fmt.Sprintf("berth %s goes on, and no workload was touched.", version.String())
}

// prepareUpgrade finds out whether the new program could take over. It changes nothing.
func (h Host) prepareUpgrade(ctx context.Context, group *runner.Group, req reloadRequest) (*transit, error) {
	if h.Self == nil || runtime.GOOS != "linux" {
		return nil, errors.New("an upgrade in place needs Linux; restart berth up")
	}
	if err := group.CanDetach(); err != nil {
		return nil, err
	}
	t := &transit{next: slices.Concat(os.Args, req.AddArgs)}
	t.Upgrade = Upgrade{Program: h.Self.path, From: version.String()}
	t.Args, t.Wait, t.StopTimeout = os.Args, req.Wait, h.Runner.StopTimeout
	var err error
	if t.Upgrade.To, err = try(ctx, h.Self.path, t.next); err != nil {
		return nil, cannotTakeOver(h.Self.path, err.Error())
	}
	return t, nil
}

func cannotTakeOver(program, why string) error {
	return fmt.Errorf("%s cannot take over: %s", program, why)
}

// open gets the files that go with the workloads, if the caller still waits.
func (t *transit) open(socket *socket, req reloadRequest) (err error) {
	if req.confirm() != nil {
		return errGivenUp
	}
	if t.former, err = os.Open(runningProgram); err == nil {
		t.socket, err = socket.listener.File()
	}
	if err == nil {
		t.caller, err = req.connection()
	}
	if err != nil {
		_, _ = t.former.Close(), t.socket.Close() // either may be nil
	}
	return err
}

// takeOver keeps the last program's workloads running, and tells the caller how the upgrade has ended.
func (h Host) takeOver(ctx context.Context, group *runner.Group, t *transit) {
	h.Claimed(group.Attach(ctx, t.workloads, h.withSidecar))
	done := Reloaded{File: h.Path, Steps: []runner.Step{}}
	if t.Failure != "" {
		err := cannotTakeOver(t.Upgrade.Program, t.Failure)
		h.Runner.Log.Error("the upgrade has failed, and the old program goes on", "error", err)
		done.Error = err.Error() + "\n" + goesOn()
		t.answer(done)
		return
	}
	done.Upgrade = &Upgrade{t.Upgrade.Program, t.Upgrade.From, version.String()}
	h.Runner.Log.Info("upgraded", "from", done.Upgrade.From, "to", done.Upgrade.To)
	if plan, err := h.readPlan(); err == nil && (len(group.Steps(h.specs(plan), nil)) > 0 || policyOf(plan.File).Digest != h.taken().Digest) {
		done.Warnings = []string{fmt.Sprintf("%s differs from what runs; to apply that, run berth reload", h.Path)}
	}
	if err := h.awaitChange(ctx, t.Wait); err != nil {
		done.Error = err.Error()
	}
	t.answer(done)
}
