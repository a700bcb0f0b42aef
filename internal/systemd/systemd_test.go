package systemd

import (
	"reflect"
	"testing"
)

func TestParseReadsEachUnitOfSystemctlShow(t *testing.T) {
	got := parse(`MainPID=412
Id=berth.service
ActiveState=active
UnitFileState=enabled

Listen=/run/docker.sock (Stream)
Listen=127.0.0.1:2375 (Stream)
Id=docker.socket
ActiveState=deactivating
UnitFileState=disabled

MainPID=0
Id=absent.service
ActiveState=inactive
UnitFileState=
`)
	want := map[string]Unit{
		"berth.service":  {State: "active", Enabled: true, PID: 412},
		"docker.socket":  {State: "deactivating", Listen: []string{"/run/docker.sock", "127.0.0.1:2375"}},
		"absent.service": {State: "inactive"},
	}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %+v, want %+v", got, want)
	}
}
