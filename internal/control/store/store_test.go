package store

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/berth/berth/internal/control/ledger"
	"github.com/berth/berth/internal/testkit/lab"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, history time.Duration) *Store {
	s, err := Open(t.Context(), Embedded{Dir: t.TempDir(), History: history})
	must(t, err)
	t.Cleanup(s.Close)
	must(t, s.Init(t.Context()))
	return s
}

func secret(name, value string) ledger.Record {
	return ledger.Record{Key: ledger.Key{Kind: ledger.KindSecret, Name: name}, Value: []byte(value)}
}

func write(t *testing.T, s *Store, records ...ledger.Record) int64 {
	t.Helper()
	out, err := s.Commit(t.Context(), nil, ledger.Txn{Writes: records})
	must(t, err)
	return out.Head
}

func secrets(t *testing.T, s *Store) (names []string) {
	_, err := s.List(t.Context(), func(page []ledger.Record) error {
		for _, r := range page {
			if r.Kind == ledger.KindSecret {
				names = append(names, r.Name)
			}
		}
		return nil
	})
	must(t, err)
	return names
}

func TestOnePartsConflictSparesTheOthers(t *testing.T) {
	s := open(t, 0)
	write(t, s, secret("taken", ""))
	create := func(name string) ledger.Txn {
		return ledger.Txn{Conditions: []ledger.Condition{{Key: secret(name, "").Key}}, Writes: []ledger.Record{secret(name, "")}}
	}
	out, err := s.Commit(t.Context(), nil, create("taken"), create("free"))
	if err != nil || !slices.Equal(out.Committed, []bool{false, true}) {
		t.Errorf("got %+v, %v", out, err)
	}
	failed, err := s.Commit(t.Context(), create("taken").Conditions, create("other"))
	if err != nil || failed.Committed[0] || failed.Head != out.Head {
		t.Errorf("with a failed shared condition: %+v, %v", failed, err)
	}
}

func TestThousandsOfWritesCommitAsOneAndListInPages(t *testing.T) {
	s := open(t, 0)
	var records []ledger.Record
	for i := range 2500 {
		records = append(records, secret(fmt.Sprintf("%04d", i), "v"))
	}
	head, enough := write(t, s, records...), errors.New("enough")
	err := s.Watch(t.Context(), head-1, func(commit []ledger.Record) error {
		if len(commit) != len(records)+1 {
			t.Errorf("the watch gave a commit of %d records", len(commit))
		}
		return enough
	})
	if names := secrets(t, s); !errors.Is(err, enough) || len(names) != len(records) || !slices.IsSorted(names) {
		t.Errorf("listed %d records; the watch ended with %v", len(names), err)
	}
}

func TestHistoryIsCompactedAndItsSpaceGivenBack(t *testing.T) {
	s := open(t, 200*time.Millisecond)
	first := write(t, s, secret("kept", "v"))
	var big []ledger.Record
	for i := range 40 {
		big = append(big, secret(fmt.Sprint("big", i), strings.Repeat("x", 1<<20)))
		write(t, s, big[i])
		big[i].Deleted = true
	}
	write(t, s, big...)
	write(t, s, secret("kept", "w"))
	lab.Eventually(t, "the file shrinks", func() error {
		if size := s.embedded.server.Server.Backend().Size(); size > 20<<20 {
			return fmt.Errorf("%d bytes", size)
		}
		return nil
	})
	ctx, cancel := context.WithTimeout(t.Context(), lab.Patience)
	defer cancel()
	if err := s.Watch(ctx, first, func([]ledger.Record) error { return nil }); !errors.Is(err, ErrCompacted) {
		t.Errorf("a watch from old history gave %v", err)
	}
	if names := secrets(t, s); !slices.Equal(names, []string{"kept"}) {
		t.Errorf("left %v", names)
	}
}

func TestEmbeddedEtcdListensOnNoPort(t *testing.T) {
	if server := open(t, 0).embedded.server; len(server.Clients)+len(server.Peers) != 0 {
		t.Errorf("it listens on %v and %v", server.Clients, server.Peers)
	}
}

func TestRestoreReplacesOnlyThisClustersRecords(t *testing.T) {
	from, to := open(t, 0), open(t, 0)
	neighbour := &Store{etcd: to.etcd, prefix: DefaultPrefix + "staging/"}
	write(t, from, secret("saved", "v"))
	write(t, to, secret("replaced", "v"))
	write(t, neighbour, secret("theirs", "v"))
	backup, err := from.Backup(t.Context())
	must(t, err)
	if err := to.Restore(t.Context(), backup, false, func(int) {}); !errors.Is(err, ErrNotEmpty) {
		t.Fatalf("got %v", err)
	}
	must(t, to.Restore(t.Context(), backup, true, func(int) {}))
	if own, theirs := secrets(t, to), secrets(t, neighbour); !slices.Equal(own, []string{"saved"}) || !slices.Equal(theirs, []string{"theirs"}) {
		t.Errorf("the cluster has %v, and its neighbour %v", own, theirs)
	}
}

func TestADamagedDatabaseIsNamed(t *testing.T) {
	dir := t.TempDir()
	s, err := Open(t.Context(), Embedded{Dir: dir})
	must(t, err)
	s.Close()
	db := filepath.Join(dir, "etcd", "member", "snap", "db")
	must(t, os.WriteFile(db, bytes.Repeat([]byte("junk"), 1<<14), 0o600))
	if _, err := Open(t.Context(), Embedded{Dir: dir}); err == nil || !strings.Contains(err.Error(), db) {
		t.Errorf("got %v", err)
	}
}

func TestADamagedBackupIsRefused(t *testing.T) {
	var file, newer bytes.Buffer
	must(t, (&Backup{Records: []ledger.Record{secret("a", "one"), secret("b", "two")}}).Encode(&file))
	if b, err := ReadBackup(bytes.NewReader(file.Bytes())); err != nil || string(b.Records[1].Value) != "two" {
		t.Fatalf("got %+v, %v", b, err)
	}
	for end := range file.Len() {
		if _, err := ReadBackup(bytes.NewReader(file.Bytes()[:end])); err == nil {
			t.Errorf("a backup cut to %d of %d bytes was accepted", end, file.Len())
		}
	}
	zw := gzip.NewWriter(&newer)
	fmt.Fprintf(zw, `{"berthBackup":%d}`, ledger.Format+1)
	must(t, zw.Close())
	if _, err := ReadBackup(&newer); err == nil || !strings.Contains(err.Error(), "reads up to format") {
		t.Errorf("a newer backup gave %v", err)
	}
}

// TestFormat1StillOpens reads a backup with a record of every kind, made by
// the first release. A later format adds a file of its own; this one stays.
func TestFormat1StillOpens(t *testing.T) {
	file, err := os.ReadFile("testdata/format1.backup")
	must(t, err)
	backup, err := ReadBackup(bytes.NewReader(file))
	must(t, err)
	state := ledger.NewState()
	for _, r := range backup.Records {
		must(t, state.Apply(r))
	}
	r, _ := state.Range("tools")
	n, _ := state.Node("n1")
	c, _ := state.Claim("arena-1")
	p, _ := state.Policy("counting")
	ports, _ := state.NodePorts("n1", backup.Origin.Time)
	got := fmt.Sprint(r.Ports, r.Allow, r.Cooldown, n.Address, n.Labels, c.Ports[0].Span(), c.Ports[0].Aliases, c.TargetAddress, p.AllowFrom,
		state.Reservations()[0].HostPort, state.Tokens()[0].Ranges, ports.Cooling[0].Ports)
	if want := "7100-7199 [10.1.0.0/24 fd00::/64] 2m 10.0.0.5 map[pool:edge] 7100-7102 [metrics] 10.244.0.3 [dashboard] 7150 [tools] 7103"; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
}
