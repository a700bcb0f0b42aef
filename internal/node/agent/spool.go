package agent

import (
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/berth/berth/api"
)

const (
	spoolDir = "claims"
	// spoolLabel, which no real label can be named, has the file of a trimmed claim.
	spoolLabel = ""
	// bulkyBytes is how much that the rules do not use a claim may keep in memory.
	bulkyBytes = 1024
)

// spool keeps the bulky parts of claims in files, named by their content. The
// rules need none of that, but a cluster that has lost the claims does.
type spool struct {
	dir string // empty keeps everything in memory

	mu        sync.Mutex
	unwritten map[string][]byte
	written   map[string]bool
	// arriving are the files of claims that have been received and not yet applied.
	arriving map[string]bool
	// added counts the bytes since the last call of unused.
	added int
}

// bulk is a file of the spool.
type bulk struct {
	Labels api.Labels `json:"labels"`
	Ports  []api.Port `json:"ports"`
}

func newSpool(dataDir string) *spool {
	s := &spool{unwritten: map[string][]byte{}, written: map[string]bool{}, arriving: map[string]bool{}}
	if dataDir != "" {
		s.dir = filepath.Join(dataDir, spoolDir)
		files, _ := os.ReadDir(s.dir) // there are none at first
		for _, file := range files {
			s.written[file.Name()] = true
		}
	}
	return s
}

func usedByRules(p api.Port) bool { return p.HostPort != 0 || p.TwinPort != 0 }

func isBulky(c api.Claim) bool {
	const perItem, perPort = 32, 200
	size := 0
	for key, value := range c.Labels {
		size += perItem + len(key) + len(value)
	}
	for _, p := range c.Ports {
		size += 2 * perItem * len(p.Aliases)
		if !usedByRules(p) {
			size += perPort
		}
	}
	return size > bulkyBytes
}

// trim leaves in an event only what the agent uses, and spools the bulk.
func (s *spool) trim(e *api.Event) {
	e.Services, e.Reservations, e.Removed.Services, e.Removed.Reservations = nil, nil, nil, nil
	for i, c := range e.Removed.Claims {
		e.Removed.Claims[i] = withoutBulk(c)
	}
	for i, c := range e.Claims {
		c.Expires, c.Overlaps = time.Time{}, nil
		if isBulky(c) {
			name := s.add(bulk{c.Labels, c.Ports})
			labels := api.Labels{spoolLabel: name}
			for _, used := range []string{api.ObjectUIDLabel, api.ClusterLabel, api.HostNetworkLabel} {
				if value := c.Labels[used]; value != "" {
					labels[used] = value
				}
			}
			c = withoutBulk(c)
			c.Labels = labels
		}
		e.Claims[i] = c
	}
}

func withoutBulk(c api.Claim) api.Claim {
	var used []api.Port
	for _, p := range c.Ports {
		if usedByRules(p) {
			p.Aliases = nil
			used = append(used, p)
		}
	}
	c.Labels, c.Ports = nil, used
	return c
}

func (s *spool) add(b bulk) (name string) {
	data, _ := json.Marshal(b) // it has just been decoded from JSON
	name = fmt.Sprintf("%.16x", sha256.Sum256(data))
	s.mu.Lock()
	defer s.mu.Unlock()
	s.arriving[name] = true
	if !s.written[name] && s.unwritten[name] == nil {
		s.unwritten[name] = data
		s.added += len(data)
	}
	return name
}

// applied says that the claims received so far are in the view, or never will be.
func (s *spool) applied() {
	s.mu.Lock()
	defer s.mu.Unlock()
	clear(s.arriving)
}

// whole undoes trim. If the file is lost it returns the claim without its
// bulk, and the error.
func (s *spool) whole(c api.Claim) (api.Claim, error) {
	name, trimmed := c.Labels[spoolLabel]
	if !trimmed {
		return c, nil
	}
	c.Labels = nil
	s.mu.Lock()
	data := s.unwritten[name]
	s.mu.Unlock()
	var err error
	if data == nil {
		data, err = os.ReadFile(filepath.Join(s.dir, name))
	}
	var b bulk
	if err == nil {
		err = json.Unmarshal(data, &b)
	}
	if err != nil {
		return c, err
	}
	c.Labels, c.Ports = b.Labels, b.Ports
	return c, nil
}

// flush writes the files that are only in memory.
func (s *spool) flush() error {
	s.mu.Lock()
	names := slices.Collect(maps.Keys(s.unwritten))
	s.mu.Unlock()
	if s.dir == "" || len(names) == 0 {
		return nil
	}
	if err := os.MkdirAll(s.dir, 0o700); err != nil {
		return err
	}
	for _, name := range names {
		s.mu.Lock()
		data := s.unwritten[name]
		s.mu.Unlock()
		path := filepath.Join(s.dir, name)
		if err := os.WriteFile(path, data, 0o600); err != nil {
			return errors.Join(err, os.Remove(path))
		}
		s.mu.Lock()
		delete(s.unwritten, name)
		s.written[name] = true
		s.mu.Unlock()
	}
	return nil
}

// wantsSweep reports whether enough has been added for unused files to matter.
func (s *spool) wantsSweep() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.added > 16<<20
}

// unused forgets the files that none of the claims needs, and returns their
// paths. The goroutine that calls flush must remove them before its next flush.
func (s *spool) unused(claims map[string]api.Claim) (paths []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	used := maps.Clone(s.arriving)
	for _, c := range claims {
		used[c.Labels[spoolLabel]] = true
	}
	maps.DeleteFunc(s.unwritten, func(name string, _ []byte) bool { return !used[name] })
	for name := range s.written {
		if !used[name] {
			delete(s.written, name)
			paths = append(paths, filepath.Join(s.dir, name))
		}
	}
	s.added = 0
	return paths
}
