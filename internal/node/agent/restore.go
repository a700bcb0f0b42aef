package agent

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/google/renameio/v2"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/node/firewall"
	"github.com/berth/berth/internal/node/firewall/nft"
	"github.com/berth/berth/internal/node/proc"
)

const (
	// SystemDir holds the data of root's agents, and of the packaged units.
	SystemDir = "/var/lib/berth"
	// unitLink, in SystemDir, leads to the data of the agent that systemd ran last, wherever that is.
	unitLink = "last-agent"
	// spareDir has a copy of a packaged unit's ranges file, for a boot at which its data is gone or damaged.
	spareDir = "/var/cache/berth"
	// rangesFile has the ranges that are in force. It is small and changes seldom,
	// so a boot can close them before it reads the state, or without it.
	rangesFile = "ranges.json"
)

// savedRanges is the content of the ranges file. It has no ranges where the
// firewall is off, or has been removed.
type savedRanges struct {
	Node     api.Node    `json:"node,omitzero"`
	Ranges   []api.Range `json:"ranges"`
	HeldBack api.Spans   `json:"heldBack,omitempty"`
}

// savedRanges returns the ranges that a state puts in force.
func (s state) savedRanges() savedRanges {
	if !s.Firewall {
		return savedRanges{}
	}
	ranges := s.Ranges()
	return savedRanges{Node: s.Node, Ranges: ranges, HeldBack: numbersOf(ranges).Without(s.Guarded)}
}

// write saves an agent's ranges, and under a packaged unit the spare copy too.
func (s savedRanges) write(dataDir string) error {
	err := s.writeIn(dataDir)
	if os.Getenv("CACHE_DIRECTORY") == spareDir {
		err = errors.Join(err, s.writeIn(spareDir))
	}
	return err
}

func (s savedRanges) writeIn(dir string) error {
	s.Node.Status = api.NodeStatus{}
	return writeJSON(filepath.Join(dir, rangesFile), s)
}

func (s savedRanges) rules() *firewall.Rules { return firewall.NewRules(s.Node, s.Ranges, s.HeldBack) }

// closed returns rules that let nobody in, for the time until the bans are read.
func (s savedRanges) closed() *firewall.Rules {
	s.Ranges = slices.Clone(s.Ranges)
	for i := range s.Ranges {
		s.Ranges[i].Allow = nil
	}
	return s.rules()
}

// linkForUnit lets a boot find the data of an agent that a packaged unit runs with a --data of its own.
func linkForUnit(dataDir string) error {
	if os.Getenv("STATE_DIRECTORY") != SystemDir {
		return nil
	}
	return renameio.Symlink(dataDir, filepath.Join(SystemDir, unitLink))
}

// savedDirs returns the directories in which agents have saved rules, the latest
// first. They are those of the --data of an agent or of berth up, or for "" of this host.
func savedDirs(data string) []string {
	dirs := []string{data, filepath.Join(data, "agent")}
	if data == "" {
		dirs, _ = filepath.Glob(filepath.Join(SystemDir, "agent", "*")) // the pattern is well formed
		dirs = append(dirs, filepath.Join(SystemDir, unitLink), filepath.Join(SystemDir, "up", "agent"), filepath.Join(SystemDir, "agent"))
	}
	written := map[string]time.Time{}
	for _, dir := range dirs {
		for _, name := range []string{stateFile, rangesFile} {
			if info, err := os.Stat(filepath.Join(dir, name)); err == nil && info.ModTime().After(written[dir]) {
				written[dir] = info.ModTime()
			}
		}
	}
	dirs = slices.DeleteFunc(dirs, func(dir string) bool { return written[dir].IsZero() })
	slices.SortStableFunc(dirs, func(a, b string) int { return written[b].Compare(written[a]) })
	return dirs
}

// hasSpare reports whether the spare copy is there, and is meant by a --data.
func hasSpare(data string) bool {
	_, err := os.Stat(filepath.Join(spareDir, rangesFile))
	return data == "" && err == nil
}

// lastRanges returns the ranges that were saved last, and their directory, which is "" if there are none.
func lastRanges(data string) (ranges savedRanges, dir string, err error) {
	if dirs := savedDirs(data); len(dirs) > 0 {
		dir = dirs[0]
		if err = readJSON(filepath.Join(dir, rangesFile), &ranges); err == nil {
			return ranges, dir, nil
		}
		s, stateErr := readState(filepath.Join(dir, stateFile))
		if stateErr == nil {
			return s.savedRanges(), dir, nil
		}
		err = errors.Join(err, stateErr)
	}
	if hasSpare(data) {
		err = readJSON(filepath.Join(spareDir, rangesFile), &ranges)
		return ranges, spareDir, err
	}
	return savedRanges{}, "", err
}

// Restored says what [Restore] did.
type Restored struct {
	// Dir is where the rules were saved. It is empty if none were.
	Dir string
	// Loaded is false if the kernel had rules already.
	Loaded bool
}

// Restore puts the rules that were saved last in force, without a server. It
// leaves out the forwards, since their targets may be gone. If it fails to read
// the claims, the ranges are closed all the same.
func Restore(data string) (Restored, error) {
	ranges, dir, err := lastRanges(data)
	if err != nil || len(ranges.Ranges) == 0 {
		return Restored{}, err
	}
	var unread error
	loaded, err := nft.Restore(func(install func(*firewall.Rules) bool) {
		if !install(ranges.closed()) {
			return
		}
		rules := ranges.rules()
		if s, err := readState(filepath.Join(dir, stateFile)); err == nil {
			s.addLasting(rules)
		} else if !errors.Is(err, os.ErrNotExist) {
			unread = fmt.Errorf("the ranges are guarded, but their claims and bans are missing until the agent starts: %w", err)
		}
		install(rules)
	})
	if errors.Is(err, firewall.ErrBusy) { // an agent is about to load its own
		err = nil
	}
	return Restored{dir, loaded}, errors.Join(err, unread)
}

// addLasting adds to the rules what of a state holds without an agent.
func (s *state) addLasting(rules *firewall.Rules) {
	var claims []api.Claim
	for _, c := range s.View.Claims {
		if c.Forwarded() || c.Process != nil && proc.Gone(*c.Process) {
			c = twinsOnly(c)
		}
		claims = append(claims, c)
	}
	rules.Update(nil, slices.AppendSeq(firewall.CloseInherited(claims, s.Containers), maps.Values(s.Containers)))
	clock := &serverClock{uptime: uptime}
	clock.restore(s.Clock, newIdentity().Process.Boot)
	rules.Now, rules.Sources = clock.now, s.Sources()
	rules.UpdateAccess(firewall.Access{Bans: s.Policy().KernelBans()})
}

func readJSON(path string, value any) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if err := json.Unmarshal(text, value); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}

// DiscardRules keeps [Restore] from loading the saved rules. An agent that starts saves them again.
func DiscardRules(data string) error {
	var errs []error
	dirs := savedDirs(data)
	if hasSpare(data) {
		dirs = append(dirs, spareDir)
	}
	for _, dir := range dirs {
		errs = append(errs, savedRanges{}.writeIn(dir))
	}
	return errors.Join(errs...)
}
