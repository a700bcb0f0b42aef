package runner

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/disk"
)

// Holdings remembers a host's claims from their grant until their release is
// confirmed, in a file each. A nil Holdings remembers nothing.
type Holdings struct {
	dir string
	log *slog.Logger

	mu     sync.Mutex
	byName map[string]holding
}

type holding struct {
	savedMember
	// inUse is set while a program of this process has the claim. The others are to be released.
	inUse bool
}

// OpenHoldings reads what the last process has left in dir.
func OpenHoldings(dir string, log *slog.Logger) (*Holdings, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	files, err := os.ReadDir(dir)
	h := &Holdings{dir: dir, log: log, byName: map[string]holding{}}
	for _, file := range files {
		path := filepath.Join(dir, file.Name())
		var s savedMember
		if text, err := os.ReadFile(path); err != nil {
			return nil, err
		} else if json.Unmarshal(text, &s) != nil || s.Claim == nil || path != h.path(s.Claim.Name) {
			_ = os.Remove(path) // a crash has left it, and the agent frees its claim
			continue
		}
		h.byName[s.Claim.Name] = holding{savedMember: s}
	}
	return h, err
}

// path is not the name itself, which may be too long for a file.
func (h *Holdings) path(name string) string {
	return filepath.Join(h.dir, fmt.Sprintf("%.16x.json", sha256.Sum256([]byte(name))))
}

// Has reports whether a claim is remembered.
func (h *Holdings) Has(name, uid string) bool {
	held, ok := h.get(name)
	return ok && held.Claim.UID == uid
}

// Empty reports whether every claim is known to be released.
func (h *Holdings) Empty() bool { return len(h.names()) == 0 }

func (h *Holdings) names() []string {
	if h == nil {
		return nil
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	return slices.Sorted(maps.Keys(h.byName))
}

func (h *Holdings) get(name string) (held holding, ok bool) {
	if h == nil {
		return held, false
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	held, ok = h.byName[name]
	return held, ok
}

// use notes a claim that a program has.
func (h *Holdings) use(s savedMember) {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	old, known := h.byName[s.Claim.Name]
	if h.byName[s.Claim.Name] = (holding{s, true}); known && old.Claim.UID == s.Claim.UID {
		return
	}
	text, err := json.Marshal(s)
	if err == nil {
		err = disk.Replace(h.path(s.Claim.Name), 0o600, text)
	}
	if err != nil {
		h.log.Warn("cannot remember the claim, so after a reboot its program waits for the servers", "claim", s.Claim.Name, "error", err)
	}
}

// giveUp notes that no program has a claim any more, and whether the servers have released it.
func (h *Holdings) giveUp(c api.Claim, released bool) {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	held, ok := h.byName[c.Name]
	if !ok || held.Claim.UID != c.UID {
		return
	}
	if h.byName[c.Name] = (holding{held.savedMember, false}); !released {
		return
	}
	delete(h.byName, c.Name)
	if err := os.Remove(h.path(c.Name)); err != nil && !errors.Is(err, os.ErrNotExist) {
		h.log.Warn("cannot forget the claim", "claim", c.Name, "error", err)
	}
}

// release frees a claim, or leaves that to [Runner.ReleaseUnused].
func (r *Runner) release(ctx context.Context, c api.Claim) error {
	err := r.mayAsk()
	if err == nil {
		err = r.Client.Release(ctx, c.Name, c.UID)
	}
	r.Holdings.giveUp(c, err == nil)
	return err
}

// releaseUnused frees the remembered claim of a name, unless a program has it.
func (r *Runner) releaseUnused(ctx context.Context, name string) error {
	if held, ok := r.Holdings.get(name); ok && !held.inUse {
		return r.release(ctx, *held.Claim)
	}
	return nil
}

// ReleaseUnused frees the remembered claims that no program has. It is for after [Group.Resume] or [Group.Attach].
func (r *Runner) ReleaseUnused(ctx context.Context) error {
	for _, name := range r.Holdings.names() {
		if err := r.releaseUnused(ctx, name); err != nil {
			return err
		}
	}
	return nil
}
