package wire

import (
	"bytes"
	"fmt"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/go-json-experiment/json"
	"github.com/go-json-experiment/json/jsontext"

	"github.com/berth/berth/api"
)

// full sets every field of a claim and of a port.
const full = `{"name":"c","uid":"u","node":"n","service":"s","labels":{"k":"v \"é\" },]"},"targetAddress":"fd00::1","ready":false,` +
	`"ports":[{"name":"p","aliases":["a","b"],"range":"r","protocol":"tcp+udp","policy":"fixed","hostPort":7000,"targetPort":80,` +
	`"servicePort":10000,"count":3,"hostAddress":"10.0.0.1","sidecar":true,"expose":true,"twinPort":20000},{}],` +
	`"managedBy":"m","ttl":"1m","process":{"pid":1},"mesh":{"port":"p","upstreams":[{"service":"up","localPort":5}]},"avoid":"1-5",` +
	`"owner":"o","created":"2026-01-02T03:04:05.000000006Z","expires":"2026-01-02T03:04:05+02:00","overlaps":["d"]}`

func TestEveryFieldIsAMember(t *testing.T) {
	var c api.Claim
	if !readClaim([]byte(full), &c) {
		t.Fatal("the quick way gave up on a claim with every field")
	}
	claim, port := claimMembers(&c), portMembers(&c.Ports[0])
	for object, members := range map[any][]member{&c: claim[:], &c.Ports[0]: port[:]} {
		for field, value := range reflect.ValueOf(object).Elem().Fields() {
			name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
			if value.IsZero() || !slices.ContainsFunc(members, func(m member) bool { return m.name == name }) {
				t.Errorf("%T has a new field, %s: make it a member, and set it in this test", object, name)
			}
		}
	}
	if data, err := appendClaim(&c); err != nil || string(data) != full {
		t.Errorf("got %s, %v", data, err)
	}
}

// agree checks that a document is read, and its claim written, as by the json package.
func agree(t *testing.T, data []byte) {
	for _, strict := range []bool{true, false} {
		var got, want api.Claim
		err, wantErr := Unmarshal(data, &got, json.RejectUnknownMembers(strict)), json.Unmarshal(data, &want, json.RejectUnknownMembers(strict))
		if fmt.Sprint(err) != fmt.Sprint(wantErr) || !reflect.DeepEqual(got, want) {
			t.Fatalf("%s\n  got  %+v, %v\n  want %+v, %v", data, got, err, want, wantErr)
		}
		if len(want.Labels) < 2 { // more come in any order
			writesAlike(t, want)
		}
	}
}

func writesAlike(t *testing.T, c api.Claim, opts ...json.Options) {
	got, err := Marshal(&c, opts...)
	want, wantErr := json.Marshal(&c, opts...)
	if fmt.Sprint(err) != fmt.Sprint(wantErr) || !bytes.Equal(got, want) {
		t.Fatalf("%+v\n  got  %s, %v\n  want %s, %v", c, got, err, want, wantErr)
	}
}

func TestEverySlipOfOneByteIsReadAlike(t *testing.T) {
	for i := range len(full) {
		agree(t, []byte(full[:i]))
		agree(t, []byte(full[:i]+full[i+1:]))
		for _, slip := range []byte("\"\\{}[],: \n0-.ex\x00\x7f\xff") {
			agree(t, []byte(full[:i]+string([]byte{slip})+full[i:]))
		}
	}
}

func TestTextThatCannotBeWrittenIsTheJSONPackagesToJudge(t *testing.T) {
	for _, c := range []api.Claim{{Name: "\xff"}, {Ports: []api.Port{{Range: "\xff"}}}, {Labels: api.Labels{"k": "\xff"}}} {
		writesAlike(t, c)
		writesAlike(t, c, jsontext.AllowInvalidUTF8(true))
	}
}

func FuzzAgreesWithTheJSONPackage(f *testing.F) {
	for _, seed := range []string{
		full, `{}`, `null`, `[]`, ` { "node" : "n" , "ready" : true , "ports" : [ { "hostPort" : 1 } , { } ] } `, `{"node":"n"}{}`,
		`{"node":"a","node":"b"}`, `{"node":"a","n\u006fde":"b"}`, `{"Node":"a"}`, `{"ports":[{"count":1,"count":2}]}`, `{"process":{"pid":1,"pod":2}}`,
		`{"node":null,"ready":null,"ports":null,"labels":null,"ttl":null,"created":null}`, `{"ports":[null]}`, `{"ports":[]}`, `{"ports":{}}`,
		`{"labels":{},"overlaps":[],"avoid":"","targetAddress":"","ttl":"0s","created":"0001-01-01T00:00:00Z","ports":[{"aliases":[]}]}`,
		`{"ports":[{"hostPort":0},{"hostPort":-1}]}`, `{"ports":[{"hostPort":01}]}`, `{"ports":[{"hostPort":1e3}]}`, `{"ports":[{"hostPort":"1"}]}`,
		`{"ports":[{"hostPort":99999999999999999999}]}`, `{"ready":truer}`, `{"name":"<\u2028\ud83d\ude00>"}`, `{"name":"\ud83d"}`,
	} {
		f.Add([]byte(seed))
	}
	f.Fuzz(agree)
}
